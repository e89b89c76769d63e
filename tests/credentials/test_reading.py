"""Keys as `shardscope.open` meets them, held against what the store and the issuer really saw."""

import random
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest

import shardscope
from shardscope import Credentials, CredentialsError, LightningConnection, ReadAhead, Refresh, Watchdog
from shardscope.testing import Faults
from shardscope_telemetry.catalogue import RETRIES, STAGE_SECONDS
from tests.conftest import apply
from tests.credentials.mocks import Issuer, Lightning
from tests.support import free_port, wait_until

URL = "s3://bucket/blob"
DATA = random.Random(0).randbytes(7 << 20)
SMALL_RANGES = ReadAhead(budget_bytes=256 << 10, range_bytes=64 << 10, connections=4)


@pytest.fixture
def guarded(store):
    """A store that takes only its issuer's keys."""
    store.put(URL, DATA)
    store.set_faults(Faults(key_lifetime=600))
    return store


def read(url=URL, **options):
    with shardscope.open(url, **options) as file:
        return file.read()


def forget_static_keys(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def test_a_read_goes_on_from_its_offset_through_one_forced_refresh_for_each_revocation(guarded, seen):
    retries, parts = seen.value(RETRIES, reason="auth"), []
    with shardscope.open(URL, credentials=guarded.issuer, read_ahead=SMALL_RANGES) as file:
        for _ in range(5):
            parts.append(file.read(1200 << 10))
            wait_until(lambda: all(request.status for request in guarded.requests()))
            guarded.revoke_keys()
        parts.append(file.read())
    assert b"".join(parts) == DATA
    counts = guarded.counts()
    assert counts.issuer_calls == 1 + 5
    assert seen.value(RETRIES, reason="auth") - retries == counts.rejected >= 5
    assert counts.bytes_sent == len(DATA)


def test_keys_that_worked_are_replaced_however_often_they_are_revoked(guarded):
    for _ in range(6):
        assert read(credentials=guarded.issuer) == DATA
        guarded.revoke_keys()
    assert guarded.counts().issuer_calls == 6


def test_a_connection_lost_after_its_keys_expired_is_resumed_with_new_ones(guarded):
    guarded.script(URL, "stall", after=300_000)
    with ThreadPoolExecutor(1) as pool:
        data = pool.submit(read, credentials=guarded.issuer, watchdog=Watchdog(stall_seconds=1))
        wait_until(lambda: guarded.counts().stalls)
        guarded.revoke_keys()
        assert data.result() == DATA
    stalled, refused, resumed = guarded.requests()[:3]
    assert (refused.status, refused.access_key) == (400, stalled.access_key)
    assert resumed.range == refused.range != stalled.range


@pytest.mark.parametrize(
    ("credentials", "origin"),
    [
        (None, "AWS_ACCESS_KEY_ID"),
        (Credentials("wrong", "wrong"), "credentials="),
        (Issuer(), "Asking again"),
    ],
)
def test_a_wrong_key_fails_after_a_few_requests_and_says_where_it_is_from(guarded, credentials, origin):
    with pytest.raises(CredentialsError, match=f"InvalidAccessKeyId.*{origin}"):
        read(credentials=credentials)
    assert guarded.counts().requests <= 8


def test_without_any_keys_the_error_points_to_anonymous_reading_which_works(store, monkeypatch):
    store.put(URL, DATA)
    forget_static_keys(monkeypatch)
    with pytest.raises(CredentialsError, match="anonymous=True"):
        read()
    assert read(anonymous=True) == DATA


def test_time_blocked_on_keys_is_its_own_stage(guarded, seen):
    guarded.set_faults(Faults(key_lifetime=600, issuer_latency=0.6))
    before = seen.value(STAGE_SECONDS, stage="credentials")
    read(credentials=guarded.issuer)
    assert seen.value(STAGE_SECONDS, stage="credentials") - before >= 0.5


def test_an_issuer_that_stays_down_ends_the_read_with_how_long_and_why(guarded):
    options = {"credentials": guarded.issuer, "refresh": Refresh(expired_seconds=0.6)}
    read(**options)
    guarded.set_faults(Faults(key_lifetime=600, issuer="down"))
    guarded.revoke_keys()
    with pytest.raises(CredentialsError, match=r"refused the keys \d+ s ago.*unavailable for \d+ s.*503"):
        read(**options)


def test_a_lightning_connection_reads_from_the_endpoint_that_it_names(guarded, serve, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    keys = guarded.issuer()
    serve(Lightning).fields = {
        "accessKeyId": keys.access_key,
        "secretAccessKey": keys.secret_key,
        "sessionToken": keys.token,
        "endpoint": guarded.endpoint,
    }
    assert read(credentials=LightningConnection("connection-1")) == DATA
    assert guarded.counts().rejected == 0


def test_a_role_assumed_from_minio_is_renewed_while_reading(minio, monkeypatch, tmp_path, seen):
    minio.client.put_object(Bucket=minio.bucket, Key="blob", Body=DATA)
    (tmp_path / "config").write_text(
        "[profile reader]\nrole_arn = arn:aws:iam::123456789012:role/reader\nsource_profile = base\n"
        "duration_seconds = 900\n"
        f"[profile base]\naws_access_key_id = {minio.access_key}\naws_secret_access_key = {minio.secret_key}"
    )
    forget_static_keys(monkeypatch)
    apply(monkeypatch, {"AWS_CONFIG_FILE": tmp_path / "config"})
    before = shardscope.stats()
    while len(attempts := seen.attempts()) < 4:
        # MinIO issues nothing shorter than 15 minutes.
        assert read(f"s3://{minio.bucket}/blob", profile="reader", refresh=Refresh(fraction=0.0004)) == DATA
    assert {(each["provider"], each["outcome"]) for each in attempts} == {("assume-role", "ok")}
    assert all(850 < each["seconds_left"] <= 900 for each in attempts)
    assert (shardscope.stats() - before).retries == 0


def test_minio_takes_the_keys_that_a_callable_gets_from_its_sts_and_refuses_wrong_ones(minio):
    minio.client.put_object(Bucket=minio.bucket, Key="blob", Body=DATA)
    url, sts = f"s3://{minio.bucket}/blob", boto3.Session().client("sts")

    def assume():
        role = sts.assume_role(RoleArn="arn:aws:iam::123456789012:role/reader", RoleSessionName="test")
        keys = role["Credentials"]
        return Credentials(
            keys["AccessKeyId"], keys["SecretAccessKey"], keys["SessionToken"], keys["Expiration"]
        )

    assert read(url, credentials=assume) == DATA
    with pytest.raises(CredentialsError, match="SignatureDoesNotMatch"):
        read(url, credentials=lambda: Credentials(minio.access_key, "not-the-secret"))
