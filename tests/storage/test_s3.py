"""S3 and its look-alikes where they differ from the fault store."""

import base64
import gzip
import hashlib
import itertools
import json
import random

import pytest

import shardscope
from shardscope.storage import urls
from shardscope.stream.client import Client
from shardscope.testing import tar_bytes
from tests.support.cli import run_cli
from tests.support.shards import number_of, sample

NUMBERS = [random.Random(n).getrandbits(60) for n in range(3000)]
LINES = "".join(f"{json.dumps(number)}\n" for number in NUMBERS).encode()
MORE = "<IsTruncated>true</IsTruncated>"


def at(endpoint):
    return {"endpoint_url": endpoint, "anonymous": True}


def gzip_encoded(objects, unpacks, honours_accept=True):
    """A bucket whose objects have Content-Encoding: gzip. One that `unpacks` does as GCS does."""

    def answer(request):
        packed = {key: gzip.compress(data, mtime=0) for key, data in objects.items()}
        key = request.path.removeprefix("/bucket/")
        if "list-type" in request.path:
            request.listing({} if ".parts" in request.path else {k: len(data) for k, data in packed.items()})
        elif key not in objects:
            request.error(404, "NoSuchKey")
        elif unpacks and not (honours_accept and "gzip" in request.headers["Accept-Encoding"]):
            request.reply(200, objects[key], {"ETag": 'W/"1"', "Transfer-Encoding": "chunked"})
        else:
            request.object(packed[key], {"Content-Encoding": "gzip"})

    return answer


@pytest.mark.parametrize("unpacks", [False, True])
def test_gzip_encoded_shards_and_manifests_are_read_whole(serve, tmp_path, unpacks):
    objects = {"d/a.jsonl": LINES}
    endpoint = serve(gzip_encoded(objects, unpacks))
    sources = ["s3://bucket/d/", "s3://bucket/d/a.jsonl", f"{endpoint}/bucket/d/a.jsonl"]
    for source in sources:
        assert list(shardscope.StreamingDataset(source, on_error="skip", **at(endpoint))) == NUMBERS
    shardscope.index(sources[0], out=tmp_path, **at(endpoint))
    (manifest,) = tmp_path.iterdir()
    objects[f"d/{manifest.name}"] = manifest.read_bytes()
    for source in (sources[0], f"{endpoint}/bucket/d/"):
        dataset = shardscope.StreamingDataset(source, on_error="skip", **at(endpoint))
        assert (len(dataset), list(dataset)) == (len(NUMBERS), NUMBERS)


@pytest.mark.parametrize("unpacks", [False, True])
def test_a_gzip_encoded_tar_is_read_whole_with_and_without_a_manifest(serve, tmp_path, unpacks):
    options = at(serve(gzip_encoded({"a.tar": tar_bytes(map(sample, range(40)))}, unpacks)))
    shardscope.index("s3://bucket/", out=tmp_path, **options)
    for manifest in (False, tmp_path):
        dataset = shardscope.StreamingDataset(
            "s3://bucket/", manifest=manifest, transform=number_of, **options
        )
        assert list(dataset) == [*range(40)]


def test_a_store_that_always_unpacks_never_gives_a_short_epoch(serve):
    endpoint = serve(gzip_encoded({"a.jsonl": LINES}, unpacks=True, honours_accept=False))
    with pytest.raises(shardscope.ConfigurationError, match="Content-Encoding"):
        list(shardscope.StreamingDataset("s3://bucket/", on_error="skip", **at(endpoint)))


TOKENS = {"format": "tokens", "sequence_length": 8, "dtype": "uint8"}


@pytest.mark.parametrize(
    ("name", "options"), [("a.bin", TOKENS), ("a.ds", TOKENS), ("a.txt", {"format": "files"})]
)
def test_gzip_is_never_taken_for_the_data_itself(serve, name, options):
    endpoint = serve(gzip_encoded({name: LINES}, unpacks=False))
    with pytest.raises(shardscope.ConfigurationError, match="Content-Encoding: gzip"):
        list(shardscope.StreamingDataset("s3://bucket/a.*", **options, **at(endpoint)))
    assert gzip.decompress(shardscope.open(f"s3://bucket/{name}", **at(endpoint)).read()) == LINES


def test_gzip_is_packed_or_read_loose_only_under_a_name_that_says_so(serve, tmp_path):
    endpoint = serve(gzip_encoded({"a.txt": LINES}, unpacks=False))
    finished = run_cli("pack", "s3://bucket/", tmp_path, "--anonymous", "--endpoint-url", endpoint)
    assert finished.status and "Content-Encoding: gzip" in finished.stderr
    endpoint = serve(gzip_encoded({"a.txt.gz": LINES}, unpacks=False))
    (found,) = shardscope.StreamingDataset("s3://bucket/", format="files", decode=True, **at(endpoint))
    assert found["txt.gz"] == LINES.decode()


@pytest.mark.parametrize(
    "page",
    [
        lambda request, n: request.listing(
            {f"{n}.tar": 1}, f"{MORE}<NextContinuationToken>x</NextContinuationToken>"
        ),
        lambda request, n: request.listing(
            {"a.tar": 1}, f"{MORE}<NextContinuationToken>{n}</NextContinuationToken>"
        ),
        lambda request, n: request.listing({"a.tar": 1}, MORE),
        lambda request, n: request.listing({"a.tar": "big"}),
        lambda request, n: request.listing({}, "<Contents><Key>a.tar</Key></Contents>"),
        lambda request, n: request.reply(200, b"<ListBucketResult><Cont"),
        lambda request, n: request.reply(200, b"<html>Sign in</html>"),
    ],
)
def test_a_damaged_or_endless_listing_is_our_error(serve, page):
    pages = itertools.count()
    endpoint = serve(lambda request: page(request, next(pages)))
    with pytest.raises(shardscope.CorruptDataError, match="listing"):
        shardscope.StreamingDataset("s3://bucket/", **at(endpoint))
    assert next(pages) <= 4


@pytest.mark.parametrize("says_continue", [False, True])
def test_a_refused_upload_is_no_outage(serve, says_continue):
    def refuse(request):
        request.close_connection = True
        request.error(403, "AccessDenied")

    endpoint = serve(refuse, **{} if says_continue else {"handle_expect_100": lambda request: True})
    with pytest.raises(shardscope.CredentialsError, match=r"denied.*1 attempt"):
        Client(at(endpoint)).put("s3://bucket/a", bytes(32 << 20))


def test_a_bucket_with_object_lock_gets_its_checksum(serve):
    digests = []

    def answer(request):
        digest = hashlib.md5(request.rfile.read(int(request.headers["Content-Length"]))).digest()
        digests.append(request.headers["Content-MD5"] == base64.b64encode(digest).decode())
        request.reply(200) if digests[-1] else request.error(400, "InvalidRequest", "Content-MD5 is required")

    client = Client(at(serve(answer)))
    for name in "ab":
        client.put(f"s3://bucket/{name}", LINES * 4)
    assert digests == [False, True, True]


def test_dots_in_a_key_are_sent_as_they_are(serve):
    endpoint = serve(lambda request: request.object(request.path.encode()))
    for _ in ("by botocore", "by the short route"):
        assert shardscope.open("s3://bucket/a/./../b", **at(endpoint)).read() == b"/bucket/a/./../b"


def test_a_directory_bucket_is_asked_only_for_folders(serve):
    def answer(request):
        request.listing({"d/a1": 1, "d/b1": 1}) if "prefix=d%2F&" in request.path else request.reply(400)

    bucket = "s3://data--use1-az4--x-s3"
    assert [info.url for info in Client(at(serve(answer))).list(f"{bucket}/d/a")] == [f"{bucket}/d/a1"]


def test_an_access_point_may_be_written_with_a_slash():
    arn = "s3://arn:aws:s3:us-east-1:123456789012:accesspoint"
    assert (
        urls.normalize(f"{arn}/point/a/b@c") == urls.normalize(f"{arn}:point/a/b@c") == f"{arn}:point/a/b@c"
    )


@pytest.mark.parametrize(
    ("status", "code", "outcome"),
    [
        (400, "ThrottlingException", "2 attempts"),
        (400, "ClientDisconnect", "2 attempts"),
        (403, "RequestTimeTooSkewed", "clock is wrong"),
        (403, "InvalidObjectState", "is archived"),
    ],
)
def test_error_codes_are_taken_for_what_they_mean(serve, status, code, outcome):
    endpoint = serve(lambda request: request.error(status, code))
    with pytest.raises(shardscope.ShardscopeError, match=outcome):
        shardscope.open("s3://bucket/a", retry=shardscope.Retry(attempts=2), **at(endpoint))


def test_many_datasets_share_keys_and_connections(serve):
    issued, connections = [], set()

    def issue():
        issued.append(1)
        return shardscope.Credentials("key", "a-shared-secret")

    def answer(request):
        connections.add(request.client_address)
        if "list-type" in request.path:
            return request.listing({"a.jsonl": 2})
        request.object(b"1\n")

    options = {"endpoint_url": serve(answer), "credentials": issue}
    datasets = [shardscope.StreamingDataset("s3://bucket/", name=f"d{n}", **options) for n in range(20)]
    connections.clear()
    passes = [iter(dataset) for dataset in datasets]
    assert [next(each) for each in passes] == [1] * 20
    assert len(issued) == 1
    assert len(connections) <= 2
