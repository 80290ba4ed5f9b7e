"""Addresses and domains that are never fetched."""

import pytest
from local_site import local_site

import context_mode

pytest_plugins = ["shared_server"]


@pytest.fixture
def site():
    with local_site() as site:
        yield site


def test_strict_mode_refuses_after_resolving_and_asks_nothing(site, user):
    said = user.cli("fetch", f"http://localhost:{site.server_port}/page", CTX_FETCH_STRICT="1", code=1)
    assert "private address" in said
    assert not site.asked


def test_a_redirect_is_checked_again(site, shared_user, shared_server):
    shared_user.write(".claude/settings.json", {"permissions": {"deny": ["WebFetch(domain:localhost)"]}})
    site.pages["/away"] = (302, {"Location": f"http://localhost:{site.server_port}/page"}, b"")
    assert "Denied" in shared_server.call("ctx_fetch_and_index", url=site.url + "/away", error=True)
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
