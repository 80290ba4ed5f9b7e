"""How one line is graded: as an error, a warning, advice or nothing."""

import pytest
from digests import digest
from sample_outputs import among_chatter, chatter

import context_mode as cm

BEFORE, AFTER = chatter(200), chatter(200, 200)


@pytest.mark.parametrize("row", cm.SIGNS, ids=lambda row: row.example[:30])
def test_each_sign_knows_its_example_at_any_size(row, monkeypatch):
    assert row.word in row.example.lower()
    assert row.pattern.search(row.example)
    assert cm.severity(row.example) == row.level

    monkeypatch.setattr(cm, "SAMPLE_ALL_LINES", 10)
    sample = cm.Sample()
    cm.discard(sample.watch(["\n".join([*BEFORE, row.example, *AFTER])]))
    is_sampled = row.example in [text for _, text, _ in sample.lines()]
    assert is_sampled == (row.level >= cm.WARNING)


@pytest.mark.parametrize(
    "line", ["0 failed", "test_error() in 0.1 s", "✓ raises an error", "  12 | error: x", "errors: 0"]
)
def test_what_is_no_failure(line):
    assert cm.severity(line) < cm.WARNING


@pytest.mark.parametrize(
    "line", ["a.c:3:5: ошибка: «x» не описан", "a.c:3:5: 错误：‘x’未声明", "KONFLIKT (Inhalt): in a.py"]
)
def test_errors_in_other_languages(line):
    assert line in digest([*chatter(300), line, *chatter(300, 300)], cap=700)


def test_a_line_that_only_sounds_bad_is_found_at_any_size(monkeypatch):
    monkeypatch.setattr(cm, "SAMPLE_ALL_LINES", 10)
    assert "cannot find -lssl" in digest(among_chatter("ld: cannot find -lssl"))


def test_mavens_closing_advice_is_no_cause():
    error = [
        "[ERROR] /shop/src/Cart.java:[4,24] cannot access org.tax.Rate",
        "[ERROR]   class file has wrong version 55.0, should be 52.0",
    ]
    advice = [
        "[ERROR] -> [Help 1]",
        "[ERROR] Re-run Maven using the -X switch to enable full debug logging.",
        "[ERROR] ",
        "[ERROR] [Help 1] http://example.org/MAVEN/MojoFailureException",
    ]
    lines = [cm.GradedLine(number, text, 1, cm.severity(text)) for number, text in enumerate([*error, *advice], 1)]
    assert len(cm.causes_in(lines)) == 1
    assert [line.number for line in lines if line.has(cm.ADVICE)] == [3, 4, 6]
