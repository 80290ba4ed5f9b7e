"""Which passage a search puts first, and how much of it comes."""

import pytest

import context_mode as cm

pytest_plugins = ["shared_server"]

FILLER = "".join(f"## Other {n}\n\nNothing much is said in part {n} of this page.\n\n" for n in range(20))


@pytest.fixture
def first_hit(shared_user, shared_server):
    """Indexes some files, such as `price_ts=...` for price.ts, and gives the first hit of a search with its heading."""

    def first_hit(query, **files):
        for name, text in files.items():
            stem, extension = name.rsplit("_", 1)
            shared_user.write(f"docs/{stem}.{extension}", text)
        shared_server.call("ctx_index", path="docs", source="docs")
        return shared_server.search(query, limit=1)

    return first_hit


@pytest.mark.parametrize(
    "signature",
    [
        "export const parsePrice = <T>(text: T): Price =>",
        "export const parsePrice = async <T extends Map<string, number>>(\n  text: T,\n  rate = 1,\n): Price =>",
        "export function parsePrice<T>(\n  text: T,\n  options: { strict: boolean },\n): Price",
        "export const parsePrice: Parser<Price> = (text) =>",
    ],
)
def test_a_function_outranks_its_type(signature, first_hit):
    types = "export type ParsePrice = (text: string) => Price;\n\nexport interface ParsePriceOptions {\n  a: 1;\n}\n"
    source = f"{types}\n{signature} {{\n  return theBody(text);\n}}\n\nconst other = parsePrice('1');\n"
    assert "theBody" in first_hit("parsePrice", price_ts=source)


def test_words_side_by_side_outrank_the_same_words_apart(shared_server):
    filler = "Other matters are set out here at some length. " * 9
    apart = f"The retry is here, and retry again. {filler}\n\n{filler} The budget is here, and budget again."
    together = f"{filler}\n\nThe retry budget is ten. {filler}"
    shared_server.call("ctx_index", content=f"# Apart\n\n{apart}\n\n# Together\n\n{together}\n", source="notes.md")
    assert "Together]" in shared_server.search("retry budget", limit=1)


RST = """Fixtures
========

Scopes
~~~~~~

Share it like this:

.. code-block:: python

    # content of conftest.py
    import pytest

{}

Pass ``scope="module"`` to share a fixture across a module.

Teardown
~~~~~~~~

Yield, and clean up afterwards.
""".format("\n\n".join(f"Remark {n} is about something else altogether." for n in range(12)))


def test_restructured_text_has_its_own_headings(first_hit):
    assert "Fixtures > Scopes" in first_hit("share a fixture across a module", fixtures_rst=RST)


def test_a_comment_in_restructured_texts_code_is_no_heading():
    assert {chunk.title for chunk in cm.chunk_document(RST, "rst")} == {"Fixtures > Scopes", "Fixtures > Teardown"}


def test_a_heading_in_a_comment_is_none():
    text = "# Top\n\n## Install\n\n<!--\n## Removed\n-->\nRun it.\n"
    assert [chunk.title for chunk in cm.chunk_document(text, "markdown")] == ["Top > Install"]


def test_a_short_section_comes_whole(first_hit):
    hit = first_hit("share a fixture across a module", fixtures_rst=RST)
    assert 'Pass ``scope="module"``' in hit
    assert "# content of conftest.py" in hit


@pytest.mark.parametrize(
    ("name", "text"),
    [("a_adoc", "= Guide\n\n== Scopes\n\nShare a fixture.\n"), ("a_org", "* Guide\n\n** Scopes\n\nShare a fixture.\n")],
)
def test_other_markups_have_their_own_headings(name, text, first_hit):
    assert "Guide > Scopes" in first_hit("share a fixture", **{name: text})


CHANGELOG = "# Changelog\n\n" + "".join(
    f"## v2.10.{n}\n\n- fix the proxy timeout: the proxy timeout in case {n}\n\n" for n in range(30)
)
MANUAL = f"# Server\n\n{FILLER}## Forwarding\n\nA proxy gives up after its `timeout`, which is thirty seconds.\n"


def test_the_manual_outranks_release_notes(first_hit):
    assert "thirty seconds" in first_hit("proxy timeout", CHANGELOG_md=CHANGELOG, server_md=MANUAL)


@pytest.mark.parametrize("version", ["2.10.4", "v2.10.4"])
def test_a_version_finds_its_release_notes(version, first_hit):
    assert "in case 4" in first_hit(f"proxy timeout {version}", CHANGELOG_md=CHANGELOG, server_md=MANUAL)


@pytest.mark.parametrize("language", ["C#", "C++"])
def test_a_name_with_punctuation_is_its_own_word(language, first_hit):
    page = "".join(f"## Install the {name} client\n\nGet kit {name} now.\n\n" for name in ("C#", "C", "C++", "Go"))
    assert f"Get kit {language} now" in first_hit(f"install {language} client", clients_md=page + FILLER)


def test_an_operator_is_found(first_hit):
    page = "".join(
        f"## Form {n}\n\nThe `{sign}` operator is number {n}.\n\n" for n, sign in enumerate(["+", "?.", "??"])
    )
    assert "is number 2" in first_hit("?? operator", operators_md=page + FILLER)
