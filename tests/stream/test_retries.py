import http.client
import io
import random
import tarfile
import threading
from unittest.mock import MagicMock

import boto3
import pytest
import urllib3
from botocore.config import Config
from hypothesis import given
from hypothesis import strategies as st

import shardscope
from shardscope import Retry
from shardscope.stream import rules
from shardscope.testing import Faults, tar_bytes
from tests.support import free_port

URL = "s3://bucket/object"
DATA = random.Random(0).randbytes(3_000_000)
QUICK = Retry(backoff_seconds=0.001)


def plain_client():
    return boto3.client("s3", config=Config(retries={"total_max_attempts": 1}))


@pytest.fixture(params=["s3", "http", "own client"])
def open_object(request, store):
    store.put(URL, DATA)
    if request.param == "own client":
        return lambda: shardscope.RetryingStream(plain_client(), "bucket", "object", watchdog=False)
    url = URL if request.param == "s3" else f"{store.endpoint}/bucket/object"
    return lambda: shardscope.open(url, retry=QUICK, watchdog=False)


def test_each_passing_fault_is_retried_and_counted(store, open_object):
    faults = ["reset", 500, "truncate", "throttle", "reset", 429, 408]
    store.script(URL, *faults, after=300_000)
    before = shardscope.stats()
    with open_object() as file:
        assert file.read() == DATA
    seen, did = shardscope.stats() - before, store.counts()
    assert seen.retries == len(faults)
    assert seen.attempts == did.requests
    assert seen.bytes_read == len(DATA)


def test_a_retry_goes_on_from_the_byte_where_it_stopped(store):
    store.put(URL, DATA[:500_000])
    store.script(URL, "truncate", after=123_457)
    assert shardscope.open(URL).read() == DATA[:500_000]
    assert store.counts().bytes_sent == 500_000


def test_progress_renews_the_budget(store):
    store.put(URL, DATA[:600_000])
    store.script(URL, *["truncate"] * 100, after=5_000)
    before = shardscope.stats()
    file = shardscope.open(URL, retry=Retry(attempts=1, backoff_seconds=0.001), watchdog=False)
    assert file.read() == DATA[:600_000]
    assert (shardscope.stats() - before).retries == 100


def test_the_final_error_says_where_and_why(store, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    store.put(URL, DATA)
    store.script(URL, "truncate", 500, 500, 502, after=1234)
    with pytest.raises(shardscope.UnavailableError) as caught:
        shardscope.open(URL, retry=Retry(attempts=3, backoff_seconds=0.001))
    for fact in (URL, "offset 1234", "rank 3", "worker main", "4 attempts", "HTTP 502"):
        assert fact in str(caught.value)


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (403, shardscope.CredentialsError),
        (404, shardscope.NotFoundError),
        (405, shardscope.ConfigurationError),
    ],
)
def test_permanent_errors_fail_at_once(store, open_object, status, error):
    store.script(URL, status)
    with pytest.raises(error):
        open_object().read()
    assert store.counts().gets == 1


def test_an_outage_longer_than_the_first_contact_budget_is_ridden_out(store):
    store.put(URL, DATA)
    file = shardscope.open(URL, retry=Retry(first_contact_seconds=0.1, max_backoff_seconds=0.2))
    store.outage(True)
    threading.Timer(1, store.outage, [False]).start()
    before = shardscope.stats()
    assert file.read() == DATA
    assert (shardscope.stats() - before).retries > 2


def test_a_store_that_never_answered_gets_a_short_budget():
    with pytest.raises(shardscope.UnavailableError, match="never answered"):
        shardscope.open(f"http://127.0.0.1:{free_port()}/a", retry=Retry(first_contact_seconds=0.3))


@pytest.mark.parametrize("chance", [0, 0.999])
def test_the_defaults_outlast_five_minutes_but_give_up_on_a_stranger_within_30_seconds(chance):
    def gives_up_after(reached):
        seconds, failures = 0.0, 1
        while not rules.exhausted(Retry(), failures, seconds, reached):
            seconds, failures = seconds + rules.backoff(Retry(), failures, chance), failures + 1
        return seconds

    assert 300 < gives_up_after(reached=True) < 360
    assert gives_up_after(reached=False) < 25


@given(st.integers(0, 10**6), st.floats(0, 1, exclude_max=True))
def test_backoff_is_capped_and_jittered(failures, chance):
    assert 0 < rules.backoff(Retry(), failures, chance) <= Retry().max_backoff_seconds
    assert rules.backoff(Retry(), failures, 0) < rules.backoff(Retry(), failures, 0.5)


def test_an_object_replaced_mid_read_is_never_spliced(store, open_object):
    store.script(URL, "truncate", after=2_000_000)
    file = open_object()
    assert file.read(10) == DATA[:10]
    store.put(URL, DATA[::-1])
    with pytest.raises(shardscope.ObjectChangedError, match="object"):
        file.read()


def test_a_server_that_ignores_range_gives_the_right_bytes(store, open_object):
    store.set_faults(Faults(ignore_range=True))
    store.script(URL, "truncate", "reset", after=700_000)
    assert open_object().read() == DATA


def test_tls_faults_are_retried(tls_store):
    tls_store.put(URL, DATA)
    tls_store.script(URL, "reset", "truncate", after=100_000)
    before = shardscope.stats()
    assert shardscope.open(URL, watchdog=False).read() == DATA
    assert (shardscope.stats() - before).retries == 2


def test_an_unknown_certificate_is_not_trusted(tls_store, monkeypatch):
    for name in ("AWS_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.delenv(name)
    with pytest.raises(shardscope.UnavailableError, match=r"CERTIFICATE_VERIFY_FAILED.*AWS_CA_BUNDLE"):
        shardscope.open(URL, retry=Retry(attempts=1))


def test_a_shard_that_is_deleted_after_the_listing_is_no_mistyped_name(store):
    store.put("s3://bucket/train/a.jsonl", b"1\n")
    dataset = shardscope.StreamingDataset("s3://bucket/train/")
    store.delete("s3://bucket/train/a.jsonl")
    with pytest.raises(shardscope.NotFoundError, match="was there when it was listed"):
        list(dataset)


def test_a_shard_that_is_denied_after_the_listing_calls_for_no_other_way_of_access(store):
    store.put("s3://bucket/train/a.jsonl", b"1\n")
    dataset = shardscope.StreamingDataset("s3://bucket/train/")
    store.script("s3://bucket/train/a.jsonl", *[403] * 5)
    with pytest.raises(shardscope.CredentialsError, match="its name is right") as raised:
        list(dataset)
    assert "anonymous" not in str(raised.value)


def test_a_file_that_changes_on_a_web_server_may_be_servers_that_disagree(store):
    store.put("s3://bucket/train/a.jsonl", b"1\n")
    dataset = shardscope.StreamingDataset(f"{store.endpoint}/bucket/train/a.jsonl")
    store.put("s3://bucket/train/a.jsonl", b"2\n")
    with pytest.raises(shardscope.ObjectChangedError, match="servers behind that address disagree"):
        list(dataset)


@pytest.mark.parametrize(("query", "advice"), [("", "headers="), ("?Signature=abc", "sign it again")])
def test_advice_on_a_refusal_goes_by_whether_the_url_is_signed(store, query, advice):
    store.put(URL, DATA)
    store.script(URL, 403)
    with pytest.raises(shardscope.CredentialsError, match=advice):
        shardscope.open(URL.replace("s3:/", store.endpoint) + query).read()


def test_a_silent_socket_times_out_without_the_watchdog(store):
    store.put(URL, DATA)
    store.script(URL, "stall", after=1000)
    before = shardscope.stats()
    assert shardscope.open(URL, watchdog=False, retry=Retry(timeout_seconds=0.5)).read() == DATA
    seen = shardscope.stats() - before
    assert (seen.retries >= 1, seen.watchdog_reconnects) == (True, 0)


def test_reads_and_seeks_match_a_file(open_object):
    chance, ours, model = random.Random(1), open_object(), io.BytesIO(DATA)
    for _ in range(40):
        if chance.random() < 0.4:
            move = chance.choice([(chance.randrange(len(DATA) + 9), 0), (99, 1), (-chance.randrange(999), 2)])
            assert ours.seek(*move) == model.seek(*move)
        amount = chance.choice([0, 1, 5000, 400_000])
        assert ours.read(amount) == model.read(amount)
    ours.close()
    with pytest.raises(ValueError, match="closed"):
        ours.read(1)


def test_an_empty_object_reads_as_empty(store, open_object):
    store.put(URL, b"")
    assert open_object().read() == b""


@pytest.mark.parametrize("mode", ["r|*", "r"])
def test_tarfile_reads_through_faults(store, open_object, mode):
    store.put(URL, tar_bytes([{"__key__": str(n), "bin": DATA[n : n + 99_000]} for n in range(20)]))
    store.script(URL, "reset", after=500_000)
    with open_object() as file, tarfile.open(fileobj=file, mode=mode) as archive:
        assert [archive.extractfile(m).read() for m in archive] == [DATA[n : n + 99_000] for n in range(20)]


def mock_client(*reads):
    client = MagicMock()
    client.head_object.return_value = {"ContentLength": "11"}
    client.get_object.return_value = {"Body": MagicMock(), "ContentLength": "11"}
    client.get_object.return_value["Body"].read.side_effect = reads
    return client


@pytest.mark.parametrize(
    "error", [http.client.IncompleteRead(b"x"), urllib3.exceptions.IncompleteRead(1, 10)]
)
@pytest.mark.parametrize("pieces", [(b"hello world",), (b"hello", b" world")])
def test_a_mock_client_that_fails_once_keeps_working(error, pieces):
    stream = shardscope.RetryingStream(mock_client(*pieces[:-1], error, pieces[-1]), "b", "k")
    before = shardscope.stats()
    assert (stream.content_size, stream.read(amt=3), stream.read(), stream.read()) == (
        11,
        b"hel",
        b"lo world",
        b"",
    )
    assert (shardscope.stats() - before).retries == 1


def test_retries_is_the_most_attempts_in_a_row():
    client = mock_client(*[ConnectionResetError()] * 9)
    with pytest.raises(OSError, match="3 attempts"):
        shardscope.RetryingStream(client, "b", "k", retries=3).read()
    assert client.get_object.call_count == 3


def test_a_bug_in_the_callers_client_is_not_retried():
    client = mock_client(ZeroDivisionError())
    with pytest.raises(ZeroDivisionError):
        shardscope.RetryingStream(client, "b", "k").read()
    assert client.get_object.call_count == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Retry(attempts=0), "Retry.attempts"),
        (lambda: shardscope.ReadAhead(connections=0), "ReadAhead.connections"),
        (lambda: shardscope.Watchdog(min_mbps=-1), "min_mbps"),
        (lambda: shardscope.open(URL, "w"), "'rb'"),
        (lambda: shardscope.open(URL, anonymus=True), "Did you mean 'anonymous'"),
        (lambda: shardscope.open(URL, retry=3), "shardscope.Retry"),
        (lambda: shardscope.open("r2://bucket/a"), "endpoint_url"),
        (lambda: shardscope.open(URL, anonymous=True, endpoint_url="nonsense"), "endpoint"),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises(shardscope.ConfigurationError, match=message):
        call()


def test_a_reader_that_jumps_about_fetches_little(store):
    store.put(URL, DATA * 10)
    with shardscope.open(URL) as file:
        for offset in range(27_000_000, 0, -3_000_000):
            file.seek(offset)
            assert file.read(100) == DATA[:100]
    assert store.counts().bytes_sent < 4_000_000
