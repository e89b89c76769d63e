import pytest

import shardscope
from shardscope.sources import lookup
from tests.sources.support import SUFFIXES, options_for, shard, source_of, write

KEYS = {"tar": "00007", "jsonl": "line 3", "npy": "block 2", "parquet": "row 2"}


def number(sample):
    return int(sample["cls"] if isinstance(sample, dict) else sample[0])


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_sample_is_found_by_position_index_and_key(suffix, indexed, tmp_path):
    for at in range(2):
        write(tmp_path / f"{at}.{suffix}", shard(suffix, range(5 * at, 5 * at + 5)))
    if indexed and suffix in ("tar", "jsonl"):
        shardscope.index(tmp_path, target_bytes=30)
    source, second = source_of(tmp_path, **options_for(suffix)), f"1.{suffix}"
    assert [number(lookup.by_position(source, at)) for at in range(10)] == list(range(10))
    assert [number(lookup.by_index(source, second, at)) for at in range(5)] == [5, 6, 7, 8, 9]
    assert number(lookup.by_key(source, KEYS[suffix], str(tmp_path / second))) == 7
    assert source.format.number(lookup.record_at(source, 7)) == (None if suffix == "tar" else 2)
    for missing in (
        lambda: lookup.by_position(source, 10),
        lambda: lookup.by_index(source, second, 5),
        lambda: lookup.by_index(source, second, -1),
        lambda: lookup.by_index(source, "2.tar", 0),
        lambda: lookup.by_key(source, "absent"),
    ):
        with pytest.raises(shardscope.NotFoundError):
            missing()


def test_lines_are_found_by_their_numbers_in_the_file_and_a_bad_one_is_named(tmp_path):
    source = source_of(write(tmp_path / "a.jsonl", b"1\n\n3\n{\n"))
    assert lookup.by_key(source, "line 3") == lookup.by_index(source, "a.jsonl", 2) == 3
    with pytest.raises(shardscope.NotFoundError, match="blank"):
        lookup.by_key(source, "line 2")
    with pytest.raises(shardscope.CorruptDataError, match=r"'line 4' of .*a\.jsonl"):
        lookup.by_position(source, 2)


def test_with_a_manifest_only_one_microshard_is_fetched(store):
    store.put("s3://bucket/d/0.tar", shard("tar", range(100)))
    shardscope.index("s3://bucket/d/", target_bytes=10_000)
    source, before = source_of("s3://bucket/d/", decode=True), store.counts()
    assert lookup.by_position(source, -1)["cls"] == 99
    assert (store.counts() - before).gets == 1
    assert source.summary() == "tar, 1 shard, 100 samples, 112.6 kB, indexed"
