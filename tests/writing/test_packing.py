import json

import shardscope
from tests.sources.support import write
from tests.support.cli import run_cli


def test_a_class_named_like_metadata_is_packed_and_read_back(tmp_path):
    for name in ("__background__/1.jpg", "cat/1.jpg", "cat/notes", "loose.txt", "__pycache__/a.pyc"):
        write(tmp_path / "in" / name, name.encode())
    printed = run_cli("pack", tmp_path / "in", tmp_path / "out").stdout
    assert "no extension: cat/notes" in printed and "outside the class folders: loose.txt" in printed
    assert json.loads((tmp_path / "out/_classes.json").read_text()) == ["__background__", "cat"]
    labels = {each["jpg"]: each["cls"] for each in shardscope.StreamingDataset(tmp_path / "out")}
    assert labels == {b"__background__/1.jpg": b"0", b"cat/1.jpg": b"1"}


def test_a_file_named_like_metadata_is_left_out_for_that_reason(tmp_path):
    for name in ("__meta__.json", "1.json"):
        write(tmp_path / "in" / name, b"{}")
    assert "for metadata: __meta__.json" in run_cli("pack", tmp_path / "in", tmp_path / "out").stdout


def test_a_broken_link_is_an_error_and_not_an_empty_field(tmp_path):
    write(tmp_path / "in/1.jpg", b"photo")
    (tmp_path / "in/2.jpg").symlink_to(tmp_path / "gone.jpg")
    finished = run_cli("pack", tmp_path / "in", tmp_path / "out")
    assert finished.status and "2.jpg does not exist" in finished.stderr
