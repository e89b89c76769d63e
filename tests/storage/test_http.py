"""Redirects, logins, rate limits, proxies and addresses."""

import base64
import random
import socket
import socketserver
import threading
import time
from pathlib import Path

import pytest

import shardscope
from shardscope.storage.network import connections
from shardscope.storage.rate_limits import seconds_to_wait
from shardscope_telemetry.redact import public_url, redact
from tests.support import wait_until

DATA = random.Random(0).randbytes(3 << 20)
SMALL_RANGES = {"read_ahead": shardscope.ReadAhead(range_bytes=256 << 10), "watchdog": False}


def read(url, **options):
    with shardscope.open(url, **SMALL_RANGES | options) as file:
        return file.read()


def test_headers_and_logins_stay_with_their_origin(serve):
    at_home, away = [], []
    other = serve(lambda request: away.append(str(request.headers)) or request.object(DATA))

    def answer(request):
        at_home.append((request.headers["X-Mine"], request.headers["Authorization"]))
        request.reply(302, headers={"Location": "/b" if request.path == "/a" else f"{other}/c"})

    assert read(serve(answer).replace("//", "//me:p@s s@") + "/a", headers={"X-Mine": "planted"}) == DATA
    assert at_home == [("planted", "Basic " + base64.b64encode(b"me:p@s s").decode())] * 2
    assert len(away) > 4
    assert not any("planted" in each or "Basic" in each for each in away)


@pytest.mark.parametrize("signs_range", [False, True])
def test_a_target_is_reused_until_it_is_refused(serve, signs_range):
    resolves = []

    def target(request):
        signed = request.path[1:]
        request.object(DATA) if signed in ("None", request.headers["Range"]) else request.reply(403)

    def hub(request):
        resolves.append(request.path)
        request.reply(302, headers={"Location": f"{cdn}/{request.headers['Range'] if signs_range else None}"})

    cdn = serve(target)
    assert read(serve(hub) + "/a") == DATA
    assert len(resolves) == 1 + signs_range


def test_opening_again_follows_a_redirect_that_has_changed(serve):
    latest = ["/old"]

    def answer(request):
        if request.path == "/latest":
            return request.reply(302, headers={"Location": latest[-1]})
        request.object(request.path.encode())

    url = serve(answer) + "/latest"
    assert read(url) == b"/old"
    latest.append("/new")
    assert read(url) == b"/new"


@pytest.mark.parametrize("location", ["/a", "file:///a", "http://[x"])
def test_a_redirect_that_leads_nowhere_is_an_error(serve, location):
    with pytest.raises(shardscope.ConfigurationError, match="redirects"):
        read(serve(lambda request: request.reply(302, headers={"Location": location})) + "/a")


def test_the_proxy_is_chosen_for_each_host(serve, monkeypatch):
    proxy = serve(lambda request: request.object(request.path.encode()))
    target = serve(lambda request: request.object(b"direct")).replace("127.0.0.1", "localhost") + "/b?c=1"
    monkeypatch.setenv("http_proxy", proxy)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert (
        read(serve(lambda request: request.reply(302, headers={"Location": target})) + "/a")
        == target.encode()
    )


@pytest.fixture
def ftp_address():
    """Of a server that turns everyone away. A client would wait long for an HTTP server to greet it."""

    class Refusing(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"530 No.\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


@pytest.mark.parametrize(
    "password", ["CANARY", "p@CANARY", "CANARY/x", "x?CANARY", "1#CANARY", "1/CANARY", "p@x/CANARY"]
)
@pytest.mark.parametrize("scheme", ["http", "s3", "ftp"])
def test_a_password_is_never_shown(serve, ftp_address, scheme, password):
    endpoint = serve(lambda request: request.reply(404))
    address = ftp_address if scheme == "ftp" else endpoint.removeprefix("http://")
    url = f"{scheme}://me:{password}@{address}/a.tar"
    assert "CANARY" not in public_url(url) + redact(f"No {url!r} here.") + str(shardscope.NotFoundError(url))
    for given in (url, Path(url)):
        with pytest.raises(shardscope.ShardscopeError) as caught:
            read(given, endpoint_url=endpoint, anonymous=True)
        assert "CANARY" not in str(caught.value)


@pytest.mark.parametrize(
    "url", ["s3://b/me@a.org/x", "http://minio:9000/b/a@2x.png", "https://a.org/@b/c@1.0/d"]
)
def test_an_at_sign_in_a_path_is_no_login(url):
    assert public_url(url) == redact(url) == url


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": "7"}, 7),
        (503, {"retry-after": "Mon, 01 Jun 2026 00:00:09 GMT", "date": "Mon, 01 Jun 2026 00:00:00 GMT"}, 9),
        (429, {"RateLimit": '"api";r=5;t=200, "resolvers";r=0;t=31'}, 31),
        (429, {"RateLimit": "limit=10, remaining=0, reset=4"}, 4),
        (429, {"RateLimit-Reset": "3"}, 3),
        (503, {"RateLimit": '"api";r=5;t=200'}, 0),
        (429, {"Retry-After": "soon"}, 0),
    ],
)
def test_every_way_to_ask_for_a_wait(status, headers, seconds):
    assert seconds_to_wait(status, headers) == seconds


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_wait_holds_back_other_requests_too(serve, scheme):
    times = []

    def answer(request):
        times.append(time.monotonic())
        request.object(b"x") if times[1:] else request.reply(429, headers={"Retry-After": "0.4"})

    endpoint = serve(answer)
    root, options = (
        endpoint if scheme == "http" else "s3://bucket",
        {"endpoint_url": endpoint, "anonymous": True},
    )
    with pytest.raises(shardscope.UnavailableError, match="429"):
        read(f"{root}/a", retry=shardscope.Retry(attempts=1), **options)
    assert read(f"{root}/b", **options) == b"x"
    assert times[1] - times[0] >= 0.4


def test_a_ban_longer_than_the_budget_fails_at_once(serve):
    with pytest.raises(shardscope.UnavailableError, match=r"wait of 3600 s.*1 attempt"):
        read(serve(lambda request: request.reply(429, headers={"Retry-After": "3600"})) + "/a")


@pytest.fixture
def one_name(monkeypatch):
    """Gives localhost the addresses of several servers."""

    def resolve_to(*servers):
        found = [
            (socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", int(s.split(":")[2]))) for s in servers
        ]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_: found)
        return servers[0].replace("127.0.0.1", "localhost") + "/a"

    return resolve_to


@pytest.mark.parametrize(
    "trouble", [lambda request: request.reply(503), lambda request: request.rfile.read()]
)
def test_a_retry_goes_to_another_address(serve, one_name, trouble):
    asked = []

    def answer(request):
        asked.append(request.server)
        trouble(request) if request.server is asked[0] else request.object(b"x")

    url = one_name(serve(answer), serve(answer))
    assert read(url, retry=shardscope.Retry(attempts=2, timeout_seconds=1)) == b"x"


def test_connections_are_spread_over_the_addresses(serve, one_name):
    asked = set()

    def answer(request):
        asked.add(request.server)
        request.object(b"x", {"Connection": "close"})

    url = one_name(serve(answer), serve(answer), serve(answer))
    assert [read(url) for _ in range(3)] == [b"x"] * 3
    assert len(asked) == 3


def test_connections_that_have_lain_idle_are_closed_by_a_request_to_any_server(store, serve, monkeypatch):
    other = serve(lambda request: request.object(b"other")) + "/a"
    store.put("s3://bucket/a", DATA)
    with shardscope.open("s3://bucket/a", **SMALL_RANGES) as file:
        assert file.read() == DATA
        assert store.counts().open_connections > 0
        monkeypatch.setattr(connections, "_IDLE_SECONDS", 0)
        assert read(other) == b"other"
        wait_until(lambda: store.counts().open_connections == 0)
