import json

import pytest

from shardscope import NotFoundError
from tests.formats.samples import read, warnings_noted
from tests.sources.support import write
from tests.support.cli import run_cli

LAYOUTS = {
    "classes": [
        "dog/1.jpg",
        "cat/a.b.JPG",
        "cat/2.jpg",
        "cat/2.seg.png",
        "__background__/1.jpg",
        "README.md",
    ],
    "flat": ["1.jpg", "1.json", "2.jpg", "a#b?1.jpg", "a#b?1.txt", "a#b?2.jpg", "a#b?2.txt", ".hidden.jpg"],
    "splits": ["train/dog/1.jpg", "train/cat/1.jpg", "val/dog/1.jpg"],
    "flat splits": ["train2017/1.jpg", "train2017/2.jpg", "val2017/1.jpg", "annotations/a.json"],
    "vehicles": ["bus/1.jpg", "train/1.jpg"],
}
CLASSES = {
    "classes": ["__background__", "cat", "dog"],
    "splits": ["cat", "dog"],
    "vehicles": ["bus", "train"],
}


def by_key(samples):
    return {sample["__key__"]: sample | {"__url__": None} for sample in samples}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_loose_files_give_the_samples_that_pack_stores(layout, store, tmp_path):
    for name in LAYOUTS[layout]:
        store.put(f"s3://bucket/in/{name}", b"" if name == "2.jpg" else name.encode())
    packed = json.loads(run_cli("pack", "s3://bucket/in/", tmp_path, "--json").stdout)
    assert packed["classes"] == CLASSES.get(layout, [])
    samples = read("s3://bucket/in/", format="files")
    assert by_key(samples) == by_key(read(tmp_path))
    for sample in samples if packed["classes"] else ():
        assert packed["classes"][int(sample["cls"])] == sample["jpg"].decode().split("/")[-2]


def test_reading_several_splits_as_one_is_warned_of(tmp_path, monkeypatch):
    warnings = warnings_noted(monkeypatch)
    for name in LAYOUTS["splits"]:
        write(tmp_path / name, b"x")
    assert [each["cls"] for each in read(tmp_path / "train", format="files", decode={"jpg": bytes})] == [0, 1]
    assert not warnings
    read(tmp_path, format="files")
    assert "Several splits" in warnings[0]


def test_a_file_that_is_too_large_costs_only_itself_and_is_not_fetched(store):
    for name, size in (("a.txt", 5), ("b.txt", 500)):
        store.put(f"s3://bucket/in/{name}", bytes(size))
    assert len(read("s3://bucket/in/", format="files", max_sample_bytes=9, on_error="skip")) == 1
    assert store.counts().bytes_sent < 500


def test_a_broken_link_is_an_error_unless_it_is_hidden(tmp_path):
    write(tmp_path / "1.txt", b"x")
    (tmp_path / ".#1.txt").symlink_to("an editor's lock")
    assert len(read(tmp_path, format="files")) == 1
    (tmp_path / "2.txt").symlink_to("gone.txt")
    with pytest.raises(NotFoundError, match=r"2\.txt"):
        read(tmp_path, format="files")


def test_a_shuffle_is_over_all_files_whatever_the_window(tmp_path):
    for number in range(400):
        write(tmp_path / f"{number // 100}/{number}.txt", b"x")
    labels = [each["cls"] for each in read(tmp_path, format="files", shuffle=True, shuffle_bytes=500)]
    assert len(labels) == 400
    assert len(set(labels[:40])) == len(set(labels[-40:])) == 4
