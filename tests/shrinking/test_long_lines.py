"""A very long line is cut round what matters in it, unless a person wrote it."""

import re

import pytest
from digests import shown
from sample_outputs import PROSE, chatter
from support import handle

pytest_plugins = ["digest_fixtures"]


def test_a_long_error_keeps_both_its_ends(job_digest):
    error = f"ERROR cannot save the order: {' > '.join(chatter(40))}: the disk quota is used up"
    reply = job_digest([*chatter(300), error, *chatter(300, 300)])
    assert "ERROR cannot save the order" in reply
    assert "the disk quota is used up" in reply


def test_an_intent_finds_its_word_at_the_end_of_a_long_chinese_line(cat_digest):
    lines = [f"第{n}行" + "这是一段很长的说明文字" * 40 for n in range(30)]
    lines[17] += "数据库连接超时了"
    assert re.search("(?m)^18: ….*数据库连接超时了$", cat_digest(lines, intent="超时"))


def test_matches_inside_one_very_long_line_are_found(cat_digest, shared_server):
    reply = cat_digest("word " * 150_000 + "zanzibar here, zanzibar " + "word " * 900 + "zanzibar", intent="zanzibar")
    assert "zanzibar here" in reply
    assert "and 1 more matches" in shared_server.call("ctx_read", source=handle(reply), grep="zanzibar")


@pytest.mark.parametrize(
    ("command", "start"),
    [
        ("git diff; grep -rn TODO src", "@@ -1 +1 @@\n+"),
        ("grep -A1 Summary a.md", ""),
        ("grep -n refunded a.md", "2:"),
        ("grep -rnE 'fn|handler' .", "a.js:1:"),
    ],
)
def test_a_long_line_stays_unless_it_is_a_generated_hit(command, start, user):
    assert user.bash(command, f"# Summary\n{start}{PROSE * 15}\n") == {}


@pytest.mark.parametrize("width", [2000, 90_000], ids=["one reply", "a first page"])
def test_a_hit_in_a_generated_line_is_cut_round_its_matches(width, shared_user, shared_server):
    filler = "a.b(c);" * width
    generated = f"start();{filler}useCart(1);{filler}end()"
    written = f"// useCart: {PROSE * 4}"
    shared_user.write("app.min.js", generated)
    shared_user.write("cart.js", written)
    reply = shared_server.shell("grep -n 'use[C]art\\|useCart\\b' app.min.js cart.js")
    assert "app.min.js:1:start();" in reply
    assert ";useCart(1);a.b(c);" in reply
    assert f"cart.js:1:{written}" in reply
    assert "[cut from " in reply
    assert len(reply) < 4000
    assert generated[:15_000] in shared_server.call("ctx_read", source=handle(reply))


def test_a_generated_hit_that_the_host_cut_before_its_match_keeps_its_place(user):
    place = f"My App.app/{'deep/' * 30}data.json:1:"
    assert shown(user.bash("rg -n useCart", place + '{"a":1},' * 2000)).startswith(f"{place}… [cut from")
