"""Fetching, from a site that the tests serve on loopback."""

import gzip
import ssl
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme
from support import handle

import context_mode

PAGE = """<!doctype html><title>Kettle</title><body><nav><a href="/">Home link</a></nav>
<div class="sidebar">Side menu</div><main><h1>Kettle manual<a class="headerlink" href="#x">¶</a></h1>
<p>Boil <b>water</b> &amp; see <a href="/care">the care page</a>.<p>Second paragraph.
<h2 id="navigation">Parts</h2><ul><li>Lid<ul><li>Hinge</ul><li>Base</ul>
<table><tr><th>Part<th>Watts<tr><td>Coil<td>2000</table>
<pre><code class="language-py">if a &lt; b:
    boil()</code></pre><script>var hidden = "<p>";</script></main><footer>Footer words</footer>"""
MARKDOWN = """# Kettle manual

Boil water & see [the care page]({}/care).

Second paragraph.

## Parts

- Lid

  - Hinge
- Base

| Part | Watts |
| --- | --- |
| Coil | 2000 |

```py
if a < b:
    boil()
```"""
HTML = {"Content-Type": "text/html"}


@pytest.fixture
def site():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            site.asked.append(self.path)
            status, headers, body = site.pages.get(self.path, (404, {}, b""))
            if self.headers["Cookie"]:
                status, headers, body = 200, {}, self.headers["Cookie"].encode()
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            try:
                while body is None and not site.over.wait(0.05):
                    self.wfile.write(b"drip ")
                self.wfile.write(body or b"")
            except OSError:
                return

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.url, site.asked, site.over = f"http://127.0.0.1:{site.server_port}", [], threading.Event()
        site.pages = {"/page": (200, HTML, PAGE.encode())}
        threading.Thread(target=site.serve_forever, args=[0.02], daemon=True).start()
        yield site
        site.over.set()
        site.shutdown()


def test_html_becomes_markdown_without_its_surroundings(site, server):
    reply = server.call("ctx_fetch_and_index", url=site.url + "/page")
    assert server.read_all(handle(reply)) == MARKDOWN.format(site.url)


def test_the_reply_is_an_outline_or_the_answers(site, server):
    sections = "".join(f"<h2>Topic {n}</h2><p>{'Plain words. ' * 40} The code is c{n}x.</p>" for n in range(12))
    site.pages["/long"] = (200, HTML, f"<h1>Long</h1>{sections}".encode())
    reply = server.call("ctx_fetch_and_index", url=site.url + "/long", source="manual")
    assert f'source="manual::{site.url}/long"' in reply and "31: ## Topic 7" in reply and "Plain words" not in reply
    assert "The code is c7x" in server.call("ctx_fetch_and_index", url=site.url + "/long", queries=["c7x"])


def test_missing_ca_roots_get_a_way_out_that_works(site, user):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    site.get_request = lambda: (context.wrap_socket(site.socket.accept()[0], server_side=True), "")
    url = site.url.replace("http:", "https:") + "/page"
    assert "SSL_CERT_FILE" in user.cli("fetch", url, code=1)
    roots = user.write("roots.pem", authority.cert_pem.bytes())
    assert user.cli("fetch", url, SSL_CERT_FILE=str(roots)).startswith("Fetched")


def test_the_cache_survives_a_restart(site, user):
    url = site.url + "/page"
    assert user.cli("fetch", url).startswith("Fetched")
    server = user.serve()
    assert "Kettle manual" in server.call("ctx_fetch_and_index", url=url) and len(site.asked) == 1
    server.call("ctx_fetch_and_index", url=url, force="true")
    server.call("ctx_fetch_and_index", url=url, ttl=0)
    assert len(site.asked) == 3 and "cache hits" in server.call("ctx_stats")


def test_charsets_gzip_redirects_and_json(site, server):
    site.pages |= {
        "/sjis": (200, {"Content-Type": "text/plain; charset=Shift_JIS"}, "東京の天気".encode("shift_jis")),
        "/meta": (200, HTML, '<meta charset="koi8-r"><p>привет'.encode("koi8-r")),
        "/zip": (200, {"Content-Encoding": "gzip"}, gzip.compress(b"was packed")),
        "/moved": (302, {"Location": "/caf%C3%A9"}, b""),
        "/caf%C3%A9": (200, {"Content-Type": "application/json"}, b'{"a":{"b":1}}'),
    }
    requests = [{"url": site.url + path} for path in ("/sjis", "/meta", "/zip", "/moved", "/café", "/gone")]
    reply = server.call("ctx_fetch_and_index", requests=requests, concurrency=3)
    assert (
        all(text in reply for text in ("東京の天気", "привет", "was packed", "HTTP 404")) and reply.count('"b": 1') == 2
    )


FAILURES = {
    "HTTP 404": (404, {}, b"missing"),
    "timed out after 3 s": (200, {}, None),
    "redirect loop": (302, {"Location": "/page"}, b""),
    "it is PDF": (200, {"Content-Type": "application/pdf"}, b"%PDF-1.7"),
    "limit of 50 MB": (200, {"Content-Length": "60000000"}, b""),
    "larger than the limit": (200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(51_000_000), 1)),
    "closed before": (200, {"Content-Length": "500"}, b"half"),
    "only http": (302, {"Location": "file:///no/such/file"}, b""),
    "login page": (200, HTML, b'<form>Sign in <input type="password"></form>'),
    "needs JavaScript": (200, HTML, b'<div id="root"></div><script src="app.js"></script>'),
}


@pytest.mark.parametrize("said", FAILURES)
def test_a_failure_is_one_line_and_the_cached_copy_stays(said, site, server):
    server.call("ctx_fetch_and_index", url=site.url + "/page")
    site.pages["/page"] = FAILURES[said]
    reply = server.call("ctx_fetch_and_index", url=site.url + "/page", force=True, timeout=3000, error=True)
    assert said in reply and "\n" not in reply and "2000" in server.search("coil watts")


def test_a_proxy_is_used(site, user):
    target = f"http://localhost:{site.server_port}/through"
    site.pages[target] = (200, {}, b"by proxy")
    assert "by proxy" in user.cli("fetch", target, HTTP_PROXY=site.url)
    assert "HTTP 404" in user.cli("fetch", target, "--force", HTTP_PROXY=site.url, NO_PROXY="localhost", code=1)
    assert site.asked == [target, "/through"]


def test_strict_mode_refuses_after_resolving_and_asks_nothing(site, user):
    assert "private address" in user.cli(
        "fetch", f"http://localhost:{site.server_port}/page", CTX_FETCH_STRICT="1", code=1
    )
    assert not site.asked


def test_a_redirect_is_checked_again(site, user, server):
    user.write(".claude/settings.json", {"permissions": {"deny": ["WebFetch(domain:localhost)"]}})
    site.pages["/away"] = (302, {"Location": f"http://localhost:{site.server_port}/page"}, b"")
    assert "Denied" in server.call("ctx_fetch_and_index", url=site.url + "/away", error=True)
    assert site.asked == ["/away"]


# The check alone: no connection is ever tried to these.
@pytest.mark.parametrize(
    "address",
    [
        "169.254.169.254",
        "::ffff:169.254.0.1",
        "64:ff9b::a9fe:1",
        "fe80::1%eth0",
        "fd00:ec2::254",
        "100.100.100.200",
        "0.0.0.0",
        "224.0.0.1",
        "240.0.0.1",
        "::",
    ],
)
def test_addresses_that_are_refused(address):
    with pytest.raises(context_mode.Problem, match="never fetched"):
        context_mode.check_address(address)


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "10.1.2.3"])
def test_private_addresses_pass_unless_strict(address, monkeypatch):
    monkeypatch.delenv("CTX_FETCH_STRICT", raising=False)
    context_mode.check_address(address)
    monkeypatch.setenv("CTX_FETCH_STRICT", "1")
    with pytest.raises(context_mode.Problem, match="private"):
        context_mode.check_address(address)


@pytest.mark.parametrize(
    ("html", "kept"),
    [
        ('<div id="pagination"><h2>Pagination</h2><p>Pass a cursor.</div>', "Pass a cursor."),
        ('<div class="tab-pane" hidden><pre>pip install</pre></div>', "pip install"),
        ("<h3><button>Is it free?</button></h3><button>Copy</button>", "### Is it free?\n\nThe end"),
        ("<h3>Struct Options<button>Copy path</button></h3>", "### Struct Options\n"),
        ("<svg/><svg width=10/>", "The end"),
        ("<table><thead><tr><th>A<th>B<tbody><tr><td>x<td>10<sup>3</sup></table>", "| x | 10^3 |"),
        ('<header><a href="/">Sign in</a><input type="password"></header>', "The end"),
    ],
)
def test_content_that_looks_like_surroundings_stays(html, kept, site, server):
    site.pages["/a"] = (200, HTML, f"<p>{'Opening words. ' * 50}</p>{html}<p>The end</p>".encode())
    assert kept in server.call("ctx_fetch_and_index", url=site.url + "/a")


def test_urls_that_differ_only_in_a_masked_part_stay_apart(site, server):
    for token in "abc123def456", "zzz999yyy888":
        site.pages[f"/a?page_token={token}"] = (200, {}, b"a page")
        server.call("ctx_fetch_and_index", url=f"{site.url}/a?page_token={token}")
    assert server.call("ctx_read").count("[masked]#") == 2


def test_what_a_script_fetched_is_counted_apart(site, user, server):
    if not user.has("node"):
        pytest.skip("node is not installed")
    code = f"console.log((await (await fetch('{site.url}/page')).text()).slice(0, 9))"
    assert server.call("ctx_execute", language="js", code=code) == "exit 0\n<!doctype"
    assert f"Not counted as saved: ctx_execute ×1, {len(PAGE.encode())} B read or fetched" in server.call("ctx_stats")


@pytest.mark.parametrize(
    ("status", "headers", "body", "said"),
    [
        (200, {"Content-Type": "text/plain; charset=windows-31j"}, "東京①".encode("cp932"), "東京①"),
        (200, {"Content-Type": "text/plain; charset=windows-874"}, "ภาษาไทย".encode("cp874"), "ภาษาไทย"),
        (
            200,
            {"Content-Encoding": "gzip"},
            gzip.compress(b"one ", mtime=0) + gzip.compress(b"two", mtime=0),
            "one two",
        ),
        (200, {"Content-Encoding": "deflate"}, zlib.compress(b"raw words", wbits=-15), "raw words"),
        (200, {"Content-Encoding": "deflate"}, zlib.compress(b"wrapped words"), "wrapped words"),
        (200, {"Content-Encoding": "deflate"}, zlib.compress(b"small window", wbits=12), "small window"),
        *(
            (200, {"Content-Type": f"text/plain; charset={label}"}, text.encode(codec), text)
            for label, codec, text in (
                ("Shift-JIS", "cp932", "東京①"),
                ("ks_c_5601-1987", "cp949", "똠방각하"),
                ("x-cp1251", "cp1251", "Привет"),
                ("latin1", "cp1252", "“5 €”"),
            )
        ),
        (302, {"Location": "/odd", "Set-Cookie": "seen=yes"}, b"", "seen=yes"),
        (429, {"Retry-After": "120"}, b"", "Retry-After: 120 s"),
    ],
)
def test_the_ways_that_servers_answer(status, headers, body, said, site, server):
    site.pages["/odd"] = status, headers, body
    assert said in server.call("ctx_fetch_and_index", url=site.url + "/odd", error=status == 429)


@pytest.mark.parametrize(
    ("html", "seen"),
    [
        (
            "<table><tr><th>Plan<th>Size<th>Price<tr><td rowspan=2>Pro<td>S<td>1<tr><td>L<td>2</table>",
            "| Pro | L | 2 |",
        ),
        ("<table><tr><th>Plan<th>Size<th>Price<tr><td colspan=2>Free<td>0</table>", "| Free | Free | 0 |"),
        ('<table><tr><th>Plan<th>SSO<tr><td>Pro<td><svg aria-label="Yes"><path/></svg></table>', "| Pro | Yes |"),
        ('<table><tr><th>Plan<th>SSO<tr><td>Free<td><img alt="No" src="no.png"></table>', "| Free | No |"),
        ("<pre><code>cd build</code><code>make clean</code></pre>", "cd build\nmake clean"),
        ("<table><thead><tr><th>Plan</thead><tr><td>Free</table>", "| Plan |\n| --- |\n| Free |"),
        ("<table><tbody><tr><td rowspan=0>Linux<td>6<tbody><tr><td>Mac<td hidden>x<td>13</table>", "\n| Mac | 13 |"),
        ("<table><tr><th>v<tr style='text-decoration: line-through'><td>1.0</table>", "| ~~1.0~~ |"),
        ("<pre>timeout = <del>30</del><ins>60</ins></pre>", "timeout = ~~30~~60"),
        ("<pre><span class=lineno>1</span>x = 1</pre>", "\nx = 1"),
        ("<p>2<sup>n-1</sup></p>", "2^(n-1)"),
        ("<math><mfrac><mn>1</mn><msqrt><mn>9</mn></msqrt></mfrac></math>", "(1)/(√(9))"),
        ("<ol start=4><li>four<li>five<li value=9>nine</ol>", "4. four\n5. five\n9. nine"),
        ("<ol reversed><li>two<li>one</ol>", "2. two\n1. one"),
        ("<meta charset=utf-8><ul><li><span aria-hidden=true>❌</span> Backups</ul>", "- ❌ Backups"),
        ("<table><tr><td>Logs<td><i class='fa fa-check'></i></table>", "| Logs | [check icon] |"),
        ("<ul><li><span class=material-icons aria-label=No>check_box_outline_blank</span> SSO</ul>", "- No SSO"),
        ("<p>Press <button>Delete</button> now.</p>", "Press Delete now."),
        ("<p>timeout: <del>30</del> 60 s</p>", "timeout: ~~30~~ 60 s"),
        (
            '<main><!--$?--><template id="B:0"></template>Loading...<!--/$--></main>'
            '<div hidden id="S:0"><p>' + "The streamed words. " * 30 + '</p></div><script>$RC("B:0","S:0")</script>',
            "The streamed words.",
        ),
    ],
    ids=lambda text: text[:40],
)
def test_a_page_says_what_its_reader_sees(html, seen, site, server):
    site.pages["/seen"] = (200, HTML, f"<!doctype html><body>{html}".encode())
    assert seen in server.read_all(handle(server.call("ctx_fetch_and_index", url=site.url + "/seen")))
