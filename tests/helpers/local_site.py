"""A web site on loopback, for the product to fetch from."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HTML = {"Content-Type": "text/html"}
PAGE = """<!doctype html><title>Kettle</title><body><nav><a href="/">Home link</a></nav>
<div class="sidebar">Side menu</div><main><h1>Kettle manual<a class="headerlink" href="#x">¶</a></h1>
<p>Boil <b>water</b> &amp; see <a href="/care">the care page</a>.<p>Second paragraph.
<h2 id="navigation">Parts</h2><ul><li>Lid<ul><li>Hinge</ul><li>Base</ul>
<table><tr><th>Part<th>Watts<tr><td>Coil<td>2000</table>
<pre><code class="language-py">if a &lt; b:
    boil()</code></pre><script>var hidden = "<p>";</script></main><footer>Footer words</footer>"""


class Handler(BaseHTTPRequestHandler):
    """Answers from the site's `pages`. A cookie is sent back as the body, and a body of None never ends."""

    def do_GET(self):
        site = self.server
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


@contextmanager
def local_site():
    """A site at `url`. Its `pages` map a path to a status, headers and a body; `asked` lists the paths requested."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.url = f"http://127.0.0.1:{site.server_port}"
        site.pages = {"/page": (200, HTML, PAGE.encode())}
        site.asked = []
        site.over = threading.Event()
        threading.Thread(target=site.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield site
        finally:
            site.over.set()
            site.shutdown()
