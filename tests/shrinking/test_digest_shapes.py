"""A digest of JSON, XML or a table says what shape the data has."""

import json

import pytest
from digests import digest
from sample_outputs import word

pytest_plugins = ["digest_fixtures"]


@pytest.mark.parametrize("indent", [None, 2])
def test_json_shows_its_shape(indent, cat_digest):
    records = [{"id": n, "state": "lost" if n == 77 else "open", "tags": ["a"]} for n in range(500)]
    reply = cat_digest(json.dumps({"items": records}, indent=indent))
    assert 'JSON: {items: [500 × {id: 0..499, state: "open" ×499 | "lost" ×1, tags: ["a"]}]}' in reply


def test_json_lines_show_their_shape_and_their_odd_entry(cat_digest):
    entries = [json.dumps({"level": 50 if n == 300 else 30, "msg": "gone" if n == 300 else "ok"}) for n in range(600)]
    reply = cat_digest(entries)
    assert "JSON Lines: [600 × {level: 30 ×599 | 50 ×1" in reply
    assert f"301: {entries[300]}" in reply


def test_a_field_may_be_a_number_or_its_text():
    rows = [json.dumps({"ms": "9000" if n == 7 else n}) for n in range(900)]
    assert "ms: 0..9000" in digest(rows, 0)


def test_a_table_shows_its_shape_and_its_header(cat_digest):
    reply = cat_digest(["city;rain", *(f"town{n};{n}.5" for n in range(900))])
    assert "Table: [900 × {city: text, rain: 0.5..899.5}]" in reply
    assert "1: city;rain" in reply


@pytest.mark.parametrize("title", [[], ["Report for March"], ["Report for March,,", ""]])
def test_a_table_keeps_its_values_as_written(title, cat_digest):
    rows = [f"{'1.10' if n % 3 else '1.1'},{1000 + n:05},item{n}" for n in range(900)]
    reply = cat_digest([*title, "version,postcode,name", *rows])
    assert "Table: [900 × {version: 1.10 ×600 | 1.1 ×300, postcode: 01000..01899, name: text}]" in reply


def test_a_table_counts_each_value_of_a_status(job_digest):
    states = ["success"] * 8 + ["error", "timeout"]
    reply = job_digest(["id,status,ms", *(f"request-{n},{states[n % 10]},{n * 7}" for n in range(500))], 0)
    assert 'status: "success" ×400 | "error" ×50 | "timeout" ×50' in reply


def test_an_xml_report_gives_each_failure_with_its_test(job_digest):
    cases = [f'<testcase classname="shop.Cart" name="test_{word(n)}" time="0.01"/>' for n in range(650)]
    for n, message in (300, "expected 3 but was 4"), (555, "the tax table is empty"):
        cases[n] = f'{cases[n][:-2]}><failure message="{message}">at Cart.java:{n}</failure></testcase>'
    reply = job_digest(['<?xml version="1.0"?>', '<testsuite tests="650">', *cases, "</testsuite>"], 0, "cat output")
    assert f'name="test_{word(300)}" time="0.01"> … <failure message="expected 3 but was 4">' in reply
    assert f'name="test_{word(555)}" time="0.01"> … <failure message="the tax table is empty">' in reply


def test_xml_in_a_comment_or_in_character_data_is_no_element(job_digest):
    cases = [f'<testcase classname="shop.Cart" name="test_{word(n)}"/>' for n in range(200)]
    failed = '<testcase name="odd"><failure><![CDATA[expected <error> but was <30>]]></failure></testcase>'
    reply = job_digest(["<testsuite>", "<!-- <testcase><failure/></testcase> -->", *cases, failed], 0, "cat output")
    assert "XML: <testcase> ×201, <testsuite> ×1, <failure> ×1\n" in reply
