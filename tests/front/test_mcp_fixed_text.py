"""The instructions and the list of tools, which every conversation pays for."""

import json

import pytest

pytest_plugins = ["shared_server"]


def fixed_text_of(server):
    parts = [server.initialize()["instructions"], server.request("tools/list")["result"]]
    return json.dumps(parts, separators=(",", ":"), ensure_ascii=False)


@pytest.fixture(scope="module")
def fixed_text(module_user):
    return fixed_text_of(module_user.serve())


def test_it_is_small_even_with_the_greeting(fixed_text, module_user):
    assert len((fixed_text + module_user.started("startup")).encode()) <= 8000


def test_it_is_the_same_from_a_later_server(fixed_text, module_user):
    module_user.started("startup")
    assert fixed_text_of(module_user.serve()) == fixed_text


@pytest.mark.parametrize("keyword", ["additionalProperties", '"const"'])
def test_the_schemas_do_without_a_keyword(keyword, fixed_text):
    assert keyword not in fixed_text


def test_tools_that_are_disabled_are_not_listed(user):
    server = user.serve(CONTEXT_MODE_DISABLE="memory")
    assert len(server.request("tools/list")["result"]["tools"]) == 11
