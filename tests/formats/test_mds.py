import json
import shutil

import numpy as np
import pytest

import shardscope
from shardscope import ConfigurationError, CorruptDataError, NotFoundError, ObjectChangedError
from tests.formats.samples import GOLDEN, MDS, ROWS, assert_same, copy_of, cut_small, edit_index, flip, read


@pytest.mark.parametrize("name", MDS)
def test_what_the_real_writer_made_reads_back_value_for_value(name):
    assert_same(read(GOLDEN / name, allow_pickle=True), MDS[name][1])


def test_arrays_are_writable():
    arrays = [value for value in read(GOLDEN / "mds-encodings")[0].values() if isinstance(value, np.ndarray)]
    assert len(arrays) == 3 and all(array.flags.writeable for array in arrays)


def test_large_shards_are_cut_unless_a_hash_covers_them_whole(monkeypatch, tmp_path):
    cut_small(monkeypatch)
    plain, hashed = (shardscope.index(GOLDEN / name, out=tmp_path / name) for name in ("mds", "mds-hashed"))
    assert plain.microshards > 2 * plain.shards and hashed.microshards == hashed.shards
    assert read(GOLDEN / "mds") == ROWS


def test_pickled_columns_are_refused_before_anything_is_read():
    with pytest.raises(ConfigurationError, match=r"'value' .* pickled.*allow_pickle=True"):
        shardscope.StreamingDataset(GOLDEN / "mds-pickle")


@pytest.mark.parametrize("name", ["mds-hashed", "mds-zstd", "mds-gz"])
def test_a_flipped_bit_fails_the_hash(tmp_path, name):
    folder = copy_of(name, tmp_path)
    flip(next(folder.glob("shard.00000.*")), -2)
    with pytest.raises(CorruptDataError, match=r"shard\.00000.* does not match its hash"):
        read(folder)


def test_a_download_that_fails_its_hash_is_tried_again(store):
    shutil.copytree(GOLDEN / "mds-hashed", store.root / "bucket/d")
    store.script("s3://bucket/d/shard.00000.mds", "corrupt", after=900)
    assert read("s3://bucket/d/") == ROWS and store.counts().corruptions == 1


def test_without_a_hash_a_wrong_size_is_still_noticed(tmp_path):
    shard = copy_of("mds", tmp_path) / "shard.00000.mds"
    flip(shard, int.from_bytes(shard.read_bytes()[8:12], "little"))
    with pytest.raises(CorruptDataError, match=r"shard\.00000\.mds is damaged"):
        read(shard.parent)


def test_a_sample_past_the_limit_is_named_or_skipped():
    with pytest.raises(CorruptDataError, match=r"'number 4' .*max_sample_bytes=42"):
        read(GOLDEN / "mds-zstd", max_sample_bytes=42)
    kept = read(GOLDEN / "mds-zstd", max_sample_bytes=42, on_error="skip")
    assert kept == [row for row in ROWS if len(row["text"]) + 8 <= 42]


def test_some_shards_can_be_chosen_and_the_index_names_them_all():
    first = json.loads((GOLDEN / "mds/index.json").read_text())["shards"][0]["samples"]
    assert read(GOLDEN / "mds/shard.00000.mds") == ROWS[:first]
    assert read(GOLDEN / "mds/shard.0000[1-9].mds") == ROWS[first:]
    assert read(GOLDEN / "mds/index.json") == ROWS


def test_a_merged_index_reads_its_subfolders_and_without_one_they_are_pointed_out(tmp_path):
    part = copy_of("mds", tmp_path)
    with pytest.raises(NotFoundError, match=f"such as {part}"):
        read(tmp_path)
    index = (part / "index.json").read_text().replace('"shard.0', '"mds/shard.0')
    (tmp_path / "index.json").write_text(index)
    assert read(tmp_path) == ROWS


def test_a_missing_or_resized_shard_is_an_error_at_once(tmp_path):
    shard = copy_of("mds", tmp_path) / "shard.00001.mds"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ObjectChangedError, match=r"shard\.00001\.mds has"):
        shardscope.StreamingDataset(shard.parent)
    shard.unlink()
    with pytest.raises(NotFoundError, match=r"shard\.00001\.mds is in index\.json"):
        shardscope.StreamingDataset(shard.parent)


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ('"zstd:7"', '"br"', ConfigurationError, "compressed with 'br'"),
        ('"format": "mds"', '"format": "csv"', ConfigurationError, "'csv' shards"),
        ('"str"', '"hologram"', ConfigurationError, "encoding 'hologram'"),
        ('"shard.00000', '"../shard.00000', CorruptDataError, "leads outside"),
        ('"samples": ', '"samples": -', CorruptDataError, r"index\.json is damaged"),
        ("}]", "}", CorruptDataError, r"index\.json is damaged"),
    ],
)
def test_an_index_that_cannot_be_followed_says_why(tmp_path, old, new, error, message):
    with pytest.raises(error, match=message):
        shardscope.StreamingDataset(edit_index(copy_of("mds-zstd", tmp_path), old, new))


def test_an_empty_shard_is_passed_over_only_if_the_index_agrees(tmp_path):
    folder = copy_of("mds", tmp_path)
    (folder / "shard.00002.mds").write_bytes(b"")
    with pytest.raises(ObjectChangedError, match="has 0 bytes"):
        read(folder)
    assert read(edit_index(folder, '"samples": 13', '"samples": 0')) == ROWS[:47]
