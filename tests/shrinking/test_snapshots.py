"""A browser tool's snapshot of a page is slimmed, and stays fit to act on."""

import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import combinations

import pytest
from digests import shown
from support import handle, tool_folder

import context_mode

pytest_plugins = ["shared_server"]

CONTROL = re.compile(
    r"(?m)^ *- '?(?:(?:link|button|textbox|searchbox|checkbox|radio|combobox|tab|menuitem)\b.*\[ref=(\w+)\]"
    r"|.*\[ref=(\w+)\] \[cursor=pointer\])"
)


def controls_in(snapshot):
    """The ref of each thing that can be clicked or typed in."""
    return [one or other for one, other in CONTROL.findall(snapshot)]


def lost_controls(snapshot, given):
    return [ref for ref in controls_in(snapshot) if f"[ref={ref}]" not in given]


def story(n):
    return f"""\
    - generic [ref=e{n}a]:
      - generic [ref=e{n}b]:
        - generic [ref=e{n}c]:
          - generic [ref=e{n}d]:
            - link "Story {n}" [ref=e{n}e] [cursor=pointer]:
              - /url: /item/{n}
          - generic [ref=e{n}f]:
            - text: {n} points, button "Pay" [ref=e0]
            - generic [ref=e{n}g] [cursor=pointer]: hide
"""


SNAPSHOT = (
    "### Page\n- Page URL: http://shop.test/news\n### Snapshot\n```yaml\n- generic [ref=e1]:\n  - main [ref=e2]:\n"
    + "".join(map(story, range(100)))
    + '    - alert [ref=e3]: Try another card.\n    - textbox "Search" [ref=e4]\n```'
)


def through_the_hook(user, snapshot):
    response = [{"type": "text", "text": snapshot}]
    tool = "mcp__playwright__browser_snapshot"
    return shown(user.claude("PostToolUse", tool_name=tool, tool_input={}, tool_response=response), snapshot)


@pytest.fixture(scope="module")
def slimmed(module_user):
    return through_the_hook(module_user, SNAPSHOT)


def test_every_control_keeps_its_ref(slimmed):
    assert lost_controls(SNAPSHOT, slimmed) == []


def test_every_control_of_any_excerpt_keeps_its_ref():
    lines = SNAPSHOT.split("\n")[:40]
    for first, last in combinations(range(len(lines)), 2):
        excerpt = lines[first:last]
        given = context_mode.slim_snapshot(excerpt)
        assert lost_controls("\n".join(excerpt), "\n".join(given)) == []


def test_a_line_that_is_no_node_costs_no_control_after_it(user):
    given = through_the_hook(user, SNAPSHOT.replace(story(3), story(3) + "and a second line of text\n"))
    assert "and a second line of text" in given
    assert lost_controls(SNAPSHOT, given) == []


@pytest.mark.parametrize(
    "text", ["Page URL: http://shop.test/news", 'link "Story 7" [ref=e7e] → /item/7', "Try another card.", "99 points"]
)
def test_the_address_the_links_and_the_text_stay(text, slimmed):
    assert text in slimmed


def test_the_wrappers_go(slimmed):
    assert len(slimmed) < len(SNAPSHOT) / 2


def test_a_pages_text_cannot_pass_for_a_control(slimmed):
    assert '"7 points, button \\"Pay\\" [ref=e0]"' in slimmed


def test_the_original_is_one_call_away(slimmed, module_user):
    assert module_user.serve().read_all(handle(slimmed)) == SNAPSHOT


def news_page():
    """Nested tables, as on an old news site."""
    rows = "".join(
        f'<tr><td><span>{n}.</span><td><center><a href="/vote/{n}"><div title="upvote">▲</div></a></center>'
        f'<td><span><a href="/item/{n}">Story number {n}</a><span> (<a href="/from/{n}"><span>site{n}.test</span></a>)'
        f'</span></span><tr><td colspan=2></td><td><span><span>{n} points</span> by <a href="/user/{n}">ana{n}</a>'
        f' <span><a href="/item/{n}">{n} comments</a></span></span><tr style="height:5px">'
        for n in range(40)
    )
    return f"<center><table><tr><td><table>{rows}</table><tr><td><form>Search: <input name=q></form></table></center>"


def shop_page():
    """Cards in layers of layout, as a component library makes them."""
    cards = "".join(
        f'<li><div><div><div><div><a href="/p/{n}">Kettle {n}</a></div><div><span>€{n}</span></div></div>'
        f'<div><div><input aria-label="Count {n}"></div><div><button>Add</button></div></div></div>'
        f'<div><div style="cursor:pointer" onclick="">More</div><div></div></div></div>'
        for n in range(60)
    )
    return f"<main><div><div><ul>{cards}</ul></div></div></main>"


def manual_page():
    """Prose and a table of data, with hardly any wrappers."""
    parts = "".join(
        f'<h2>Option {n}</h2><p>It sets limit {n}, as <a href="/limits#{n}">the limits</a> say. Use <code>-o{n}</code>.'
        f"<table><tr><th>Type<th>Default<tr><td>number<td>{n}</table><button>Copy</button>"
        for n in range(30)
    )
    return f"<main><h1>Options</h1>{parts}</main>"


@pytest.mark.on_request
@pytest.mark.needs("playwright-mcp")
@pytest.mark.parametrize(("page", "most"), [(news_page, 0.5), (shop_page, 0.5), (manual_page, 1)])
def test_the_real_playwright_server(page, most, user):
    user.write("index.html", f"<!doctype html><meta charset=utf-8><title>Test</title>{page()}")
    options = ["--headless", "--no-sandbox", "--isolated", "--executable-path", shutil.which("chromium")]
    browser = user.serve(command=[tool_folder("playwright-mcp") / "playwright-mcp", *options], TMPDIR="/tmp")  # short
    browser.initialize()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=user.project)) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        browser.call("browser_navigate", url=f"http://127.0.0.1:{site.server_port}/")
        snapshot = browser.call("browser_snapshot")
        browser.call("browser_close")
        site.shutdown()
    given = through_the_hook(user, snapshot)
    controls = controls_in(snapshot)
    print(f"{len(controls)} controls; {len(given.encode()):,} of {len(snapshot.encode()):,} bytes")
    assert len(controls) >= 60
    assert lost_controls(snapshot, given) == []
    assert len(given.encode()) <= most * len(snapshot.encode())
