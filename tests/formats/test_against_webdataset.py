"""What docs/migrating.md says about webdataset, checked against webdataset."""

import pytest
import webdataset
from PIL import Image

from shardscope import CorruptDataError
from shardscope.testing import tar_bytes
from tests.formats.samples import assert_same, picture_bytes, read


@pytest.fixture
def shard(tmp_path):
    grey = picture_bytes(Image.new("L", (2, 2), 7))
    (tmp_path / "a.tar").write_bytes(tar_bytes([{"__key__": key, "png": grey, "id": "1"} for key in "aba"]))
    return tmp_path / "a.tar"


def theirs(shard):
    return webdataset.WebDataset(str(shard), shardshuffle=False)


def test_map_drops_none_and_copies_the_key_and_transform_does_neither(shard):
    def only_a(sample):
        return {"n": 1} if sample["__key__"] == "a" else None

    assert list(theirs(shard).map(only_a)) == [{"n": 1, "__key__": "a"}] * 2
    assert read(shard, transform=only_a) == [{"n": 1}, None, {"n": 1}]


def test_decode_pil_is_decode_true_and_a_conversion_to_rgb(shard):
    for other, ours in zip(theirs(shard).decode("pil"), read(shard, decode=True), strict=True):
        assert (ours["png"].mode, ours["id"], other["id"]) == ("L", b"1", 1)
        assert_same(ours["png"].convert("RGB"), other["png"])


def test_only_we_notice_a_cut_between_two_members(shard):
    shard.write_bytes(shard.read_bytes()[:4096])
    assert len(list(theirs(shard))) == 2
    with pytest.raises(CorruptDataError, match="cut short"):
        read(shard)
