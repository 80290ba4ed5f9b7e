"""The table that tells reading from machine output. Each row's example is replayed."""

import pytest

import context_mode as cm


@pytest.mark.parametrize("rule", cm.KIND_RULES, ids=lambda rule: rule.name)
def test_an_example_is_decided_by_its_own_rule(rule):
    text = cm.Specimen(rule.output, cm.hint_from_command(rule.command), rule.failed, fits=rule.fits)
    assert cm.kind_of_text(text).name == rule.name


def test_no_two_rules_share_a_name():
    names = [rule.name for rule in cm.KIND_RULES]
    assert sorted(set(names)) == sorted(names)
