"""The manual's links, and the names that it gives of the code, lead somewhere."""

import re
from pathlib import Path

import pytest
from manual_pages import PAGES, anchors_of, links_of

import context_mode

README = PAGES[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file(page):
    assert [target.name for target, _ in links_of(page) if not target.exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_anchor_is_a_heading(page):
    links = [(target, anchor) for target, anchor in links_of(page) if anchor and target.exists()]
    assert [f"{target.name}#{anchor}" for target, anchor in links if anchor not in anchors_of(target)] == []


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {README} - {target for target, _ in links_of(README)} == set()


def test_the_first_page_that_the_readme_links_to_is_the_first_day():
    assert next(target.name for target, _ in links_of(README) if target.suffix == ".md") == "first-day.md"


def test_the_names_in_the_architecture_are_the_modules():
    page = next(page for page in PAGES if page.stem == "architecture")
    names = set(re.findall(r"`(?:\w+\.(?=on_|book))?([A-Za-z_]+)`", page.read_text()))
    words = set(re.findall(r"\w+", Path(context_mode.__file__).read_text()))
    assert names - words == set()
