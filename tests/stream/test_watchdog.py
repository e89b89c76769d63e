import random
import threading
import time

import boto3
import pytest

import shardscope
from shardscope import Watchdog
from shardscope.stream.rules import Sighting, Standard, verdict
from shardscope.testing import Faults
from tests.support import wait_until

DATA = random.Random(0).randbytes(12_000_000)


@pytest.fixture
def url():
    # A bucket's pace is remembered for the life of the process, so each test reads from its own.
    return f"s3://bucket-{random.SystemRandom().randrange(10**12)}/object"


def opener(how, url, **options):
    if how == "open":
        return lambda: shardscope.open(url, **options)
    return lambda: shardscope.RetryingStream(boto3.client("s3"), *url[5:].split("/"), **options)


def reconnects_while(read):
    before = shardscope.stats()
    read()
    return (shardscope.stats() - before).watchdog_reconnects


@pytest.mark.parametrize("how", ["open", "own client"])
@pytest.mark.parametrize("fault", ["stall", "slow", "hang"])
def test_a_bad_connection_is_replaced_and_closed_without_losing_a_byte(store, url, how, fault):
    store.put(url, DATA)
    store.set_faults(Faults(slow_rate=40_000))
    open_object = opener(how, url, watchdog=Watchdog(stall_seconds=1.5))
    open_object().read()
    store.script(url, fault, after=300_000)
    before = shardscope.stats()
    assert open_object().read() == DATA
    seen = shardscope.stats() - before
    assert seen.watchdog_reconnects >= 1
    assert seen.retries == 0
    if (how, fault) != ("own client", "hang"):  # there, only the client's own timeout can close it
        wait_until(lambda: any(r.fault == fault and r.bytes_sent < 1_000_000 for r in store.requests()))


@pytest.mark.parametrize("how", ["open", "own client"])
def test_a_stall_over_tls_gives_the_right_bytes(tls_store, url, how):
    tls_store.put(url, DATA)
    tls_store.script(url, "stall", after=300_000)
    assert opener(how, url, watchdog=Watchdog(stall_seconds=0.7))().read() == DATA


def test_a_store_that_always_stalls_ends_in_an_error(store, url):
    store.put(url, DATA)
    store.script(url, *["hang"] * 9)
    with pytest.raises(shardscope.UnavailableError, match="stalled"):
        shardscope.open(url, watchdog=Watchdog(stall_seconds=0.1), retry=shardscope.Retry(attempts=3))


def test_it_is_quiet_on_a_slow_line(store, url):
    store.put(url, DATA[:3_000_000])
    store.set_faults(Faults(rate=600_000))
    assert reconnects_while(lambda: shardscope.open(url).read()) == 0


def test_it_is_quiet_while_the_consumer_pauses(store, url):
    store.put(url, DATA)

    def read_with_a_pause():
        with opener("own client", url, watchdog=Watchdog(min_mbps=0.5, window_seconds=1))() as file:
            first = file.read(5_000_000)
            time.sleep(2)
            assert first + file.read() == DATA

    assert reconnects_while(read_with_a_pause) == 0


def test_it_is_quiet_when_busy_python_starves_the_readers(tls_store, url):
    tls_store.put(url, DATA[:4_000_000])
    shardscope.open(url).read()
    done = threading.Event()

    def spin():
        while not done.is_set():
            sum(range(1000))

    threading.Thread(target=spin).start()
    try:
        assert reconnects_while(lambda: shardscope.open(url).read()) == 0
    finally:
        done.set()


@pytest.mark.parametrize(("switch", "least", "most"), [("1", 1, 4), ("0", 0, 0)])
def test_the_floor_applies_backs_off_and_can_be_switched_off(store, url, monkeypatch, switch, least, most):
    store.put(url, DATA[:1_000_000])
    store.set_faults(Faults(rate=400_000))
    monkeypatch.setenv("RETRYING_STREAM_WATCHDOG", switch)
    # Without backing off, 2.5 s of reading would be cut about ten times.
    options = {"watchdog": Watchdog(min_mbps=50, window_seconds=0.2)} if switch == "1" else {}
    if switch == "0":
        store.script(url, "slow", after=1)
        monkeypatch.setenv("RETRYING_STREAM_WATCHDOG_MIN_MBPS", "50")
    assert least <= reconnects_while(lambda: shardscope.open(url, **options).read()) <= most


def test_the_cosmos_variables_are_read(monkeypatch):
    from shardscope.stream.settings import watchdog_from

    monkeypatch.setenv("RETRYING_STREAM_WATCHDOG_MIN_MBPS", "50")
    assert watchdog_from(None) == Watchdog(min_mbps=50)
    monkeypatch.setenv("RETRYING_STREAM_WATCHDOG", "0")
    assert not watchdog_from(None).enabled
    monkeypatch.setenv("RETRYING_STREAM_WATCHDOG_MIN_MBPS", "fast")
    with pytest.raises(shardscope.ConfigurationError, match="MIN_MBPS"):
        shardscope.open("s3://bucket/a")


def steady(rate, seconds=1.0, **more):
    return Sighting([(0.05, int(rate / 20))] * int(seconds * 20), silence=0, **more)


FAST = [90e6] * 8


@pytest.mark.parametrize(
    ("seen", "standard", "expected"),
    [
        (steady(1e6), Standard(FAST), "slow"),
        (steady(30e6), Standard(FAST), None),
        (steady(30e6), Standard([3e9]), None),
        (steady(1e6), Standard(), None),
        (steady(1e6), Standard(FAST, sibling_rates=[1e6] * 3), None),
        (steady(1e6), Standard([1e6], sibling_rates=FAST), "slow"),
        (steady(1e6, seconds=0.15), Standard(FAST), None),
        (steady(1e6), Standard(FAST, latencies=[0.3]), None),
        (steady(1e6, bytes_left=10_000), Standard(FAST), None),
        (steady(1e6), Standard(FAST, futile_reconnects=3), None),
        (Sighting([], silence=0.7), Standard(FAST), "stalled"),
        (Sighting([], silence=0.7, stalls=1), Standard(FAST), None),
        (Sighting([], silence=2), Standard([50e3]), None),
        (Sighting([(0.05, 9)], silence=0.35), Standard(FAST, quiet_seconds=0.05), "stalled"),
        (Sighting([(0.05, 9)], silence=0.35), Standard(FAST, quiet_seconds=0.35), None),
        (Sighting([], silence=0.7), Standard(FAST, unanswered_siblings=5), None),
        (Sighting([], silence=2), Standard(), None),
        (Sighting([], silence=5), Standard(), "stalled"),
        (Sighting([], silence=8), Standard(FAST, latencies=[3]), None),
        (Sighting([], silence=9), Standard(FAST, latencies=[3]), "stalled"),
    ],
)
def test_verdicts(seen, standard, expected):
    assert (verdict(Watchdog(), seen, standard) or [None])[0] == expected
