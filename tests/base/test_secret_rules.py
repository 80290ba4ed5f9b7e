"""The two tables that say what a secret is. Each row's example is replayed."""

import pytest

import context_mode as cm


def each(rules):
    return pytest.mark.parametrize("rule", rules, ids=lambda rule: rule.name)


@each(cm.SECRET_RULES)
def test_a_form_of_secret_is_found_by_its_own_rule(rule):
    assert list(cm.secret_spans(rule.example, [rule]))


@each(cm.SECRET_RULES)
def test_a_form_of_secret_is_masked(rule):
    secret = rule.pattern.search(rule.example)["secret"]
    assert secret not in cm.mask_secrets(rule.example)


@each(cm.NAMED_VALUE_RULES)
def test_a_named_value_is_decided_by_its_own_rule(rule):
    assert cm.named_value_rule(cm.NAMED_SECRET.search(rule.example)).name == rule.name


@each(cm.NAMED_VALUE_RULES)
def test_a_named_value_is_masked_if_its_rule_says_so(rule):
    assert (cm.MASK in cm.mask_secrets(rule.example)) == rule.is_secret
