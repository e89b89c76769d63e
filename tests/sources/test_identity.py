"""Each object is read once: different queries are different objects, and different spellings are not."""

import re
import shutil

import pytest

import shardscope
from shardscope.plan import stable
from tests.sources.support import SUFFIXES, numbers, options_for, shard, source_of, web_server, write
from tests.support import REPOSITORY

NO_RETRY = shardscope.Retry(attempts=1)


def part_of(path):
    found = re.search(r"data\.(\w+)\?.*part=(\d+)", path)
    return shard(found[1], [300 + 2 * int(found[2]), 301 + 2 * int(found[2])]) if found else 404


def stored_bytes(folder):
    return b"".join(path.name.encode() + path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("count", [3, 18])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_queries_name_objects_and_a_new_signature_still_finds_them_in_the_cache(suffix, count, tmp_path):
    def read(signature):
        url = f"{base}/data.{suffix}?tenant=hush&part={{0..{count - 1}}}&X-Amz-Signature={signature}"
        return numbers(url, cache_dir=tmp_path, retry=NO_RETRY, **options_for(suffix))

    with web_server(lambda path: 503 if "second" in path else part_of(path)) as base:
        assert read("first-secret") == read("second") == list(range(300, 300 + 2 * count))
    assert not re.search(b"hush|first-secret", stored_bytes(tmp_path))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_datasets_that_differ_only_in_a_query_share_a_cache_without_mixing(suffix, tmp_path):
    with web_server(part_of) as base:
        for part in (0, 1):
            found = numbers(f"{base}/data.{suffix}?part={part}", cache_dir=tmp_path, **options_for(suffix))
            assert found == [300 + 2 * part, 301 + 2 * part]


def test_an_index_keeps_queries_apart_and_stores_none(tmp_path):
    out = tmp_path / "manifest"
    with web_server(part_of) as base:
        url = f"{base}/data.tar?tenant=hush&part="
        assert shardscope.index(url + "{0..2}", out=out).samples == 6
        assert numbers(url + "{0..2}&sig=new", manifest=out) == list(range(300, 306))
        assert numbers(url + "1", manifest=out) == [302, 303]
        for part in "01":
            shardscope.index(url + part, out=tmp_path / "single")
        assert numbers(url + "1", manifest=tmp_path / "single") == [302, 303]
    assert b"hush" not in stored_bytes(tmp_path)


def test_a_query_that_tells_no_shards_apart_is_no_part_of_the_id():
    data = shard("tar", [1])
    with web_server(lambda path: data) as base:
        found = source_of(f"{base}/0.tar?download=true").content_id
    assert found == stable.digest([(f"{base}/0.tar", len(data))])


def test_a_signed_folder_that_starts_from_its_cached_listing_still_signs_its_requests(tmp_path):
    write(tmp_path / "train/0.tar", shard("tar", [7]))
    shardscope.index(tmp_path / "train")

    def answer(path):
        name, _, query = path[1:].partition("?")
        if query == "v=1&sig=new" and name.endswith("manifest"):
            return 503
        return (tmp_path / name).read_bytes() if "sig" in query else 403

    with web_server(answer) as base:
        shardscope.StreamingDataset(f"{base}/train/?v=1&sig=old", cache_dir=tmp_path / "cache")
        assert numbers(f"{base}/train/?v=1&sig=new", cache_dir=tmp_path / "cache", retry=NO_RETRY) == [7]


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_shard_named_twice_is_read_once(suffix, indexed, tmp_path):
    folder = tmp_path / "data"
    first, _ = (write(folder / f"{n}.{suffix}", shard(suffix, [n])) for n in range(2))
    (tmp_path / "link").symlink_to(folder)
    (tmp_path / f"alias.{suffix}").symlink_to(first)
    if indexed and suffix in ("tar", "jsonl"):
        shardscope.index(folder)
    again = [
        first,
        f"file://{first}",
        f"/{folder}/../data/0.{suffix}",
        tmp_path / "link",
        tmp_path / "link" / first.name,
        tmp_path / f"alias.{suffix}",
        folder / "[01].*",
    ]
    for whole in (folder, folder / f"*.{suffix}"):
        for other in again:
            assert numbers([whole, other], **options_for(suffix)) == [0, 1], (whole, other)
            assert numbers([other, whole], **options_for(suffix)) == [0, 1], (other, whole)


@pytest.mark.parametrize("name", ["mds", "litdata"])
def test_a_chunk_named_twice_is_read_once(name, tmp_path):
    folder = shutil.copytree(REPOSITORY / "tests/golden/formats" / name, tmp_path / "data")
    (tmp_path / "link").symlink_to(folder)
    sources = [folder, min(folder.glob("*0*")), tmp_path / "link"]
    assert len(shardscope.StreamingDataset(sources)) == len(shardscope.StreamingDataset(folder))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_shard_with_two_signatures_is_read_once(suffix):
    with web_server(part_of) as base:
        twice = [f"{base}/data.{suffix}?part=0&Expires={n}&Signature={n}" for n in range(2)]
        assert numbers(twice, **options_for(suffix)) == [300, 301]
