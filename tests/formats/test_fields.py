import pytest

import shardscope
from shardscope.testing import tar_bytes
from tests.formats.samples import read
from tests.sources.support import write


@pytest.mark.parametrize("size", [10, 50_000])
def test_fields_keeps_only_those_members_and_changes_no_order(size, tmp_path):
    write(
        tmp_path / "a.tar",
        tar_bytes({"__key__": f"{n}", "mp4": bytes(size), "Seg.png": "s", "cls": f"{n}"} for n in range(80)),
    )
    options = {"shuffle": True, "shuffle_bytes": 30_000}
    expected = [{name: each[name] for name in each if name != "mp4"} for each in read(tmp_path, **options)]
    assert read(tmp_path, fields=["cls", "seg.PNG"], max_sample_bytes=100, **options) == expected
    with pytest.raises(
        shardscope.CorruptDataError, match=r"none of those in fields=.*'mp4', 'seg.png', 'cls'"
    ):
        read(tmp_path, fields=["jpg"])
    with pytest.raises(shardscope.ConfigurationError, match="list of names"):
        read(tmp_path, fields="cls")
