import json

from PIL import Image

from tests.formats.samples import GOLDEN, picture, picture_bytes
from tests.sources.support import shard, write
from tests.support.cli import run_cli


def shown(*arguments):
    finished = run_cli("show", *arguments, "--json")
    assert finished.status == 0, finished.stderr
    return json.loads(finished.stdout)


def test_show_tells_what_a_dataset_holds():
    result = shown(GOLDEN.parent / "arrow")
    assert (result["format"], result["shards"], result["samples"], result["indexed"]) == (
        "arrow",
        2,
        20,
        False,
    )
    assert result["fields"] == {"id": "int", "text": "str", "label": "int", "image": "dict", "grid": "list"}
    assert [each["value"]["text"] for each in result["shown"]] == ["naïve 0", "naïve 1", "naïve 2"]
    assert shown(GOLDEN.parent / "arrow", "--position", 13)["shown"][0]["key"] == "row 3"
    chosen = shown(GOLDEN.parent / "arrow", "--key", "row 3", "--shard", "data-00001-of-00002.arrow")
    assert chosen["shown"][0]["value"]["id"] == 13
    assert run_cli("show", GOLDEN.parent / "arrow", "--position", 20).status == 3


def test_values_of_every_type_are_shown_as_short_strict_json():
    for name in ("mds-encodings", "litdata-serializers", "litdata-tuples"):
        assert len(json.dumps(shown(GOLDEN / name, "-n", 1), allow_nan=False)) < 3000
        assert run_cli("show", GOLDEN / name).status == 0


def test_a_bad_sample_is_named_and_a_samples_text_cannot_drive_the_terminal(tmp_path):
    printed = run_cli("show", write(tmp_path / "a.jsonl", b'{"\\u001b[2J": NaN}\n{\n')).stdout
    assert "\x1b" not in printed and "'line 2'" in printed and "not indexed" in printed


def test_many_files_without_a_manifest_are_not_all_opened(store):
    for number in range(64):
        store.put(f"s3://bucket/d/{number:02}.parquet", shard("parquet", [number] * 5))
    result = shown("s3://bucket/d/")
    assert (result["shards"], result["samples"], result["estimated_samples"]) == (64, None, 320)
    assert store.counts().gets < 20


def test_a_contact_sheet_has_the_images(tmp_path):
    for number in range(4):
        write(tmp_path / f"in/cat/{number}.png", picture_bytes(picture(number)))
    assert (
        shown(tmp_path / "in", "--format", "files", "--contact-sheet", tmp_path / "s.png")["fields"]["png"]
        == "image"
    )
    with Image.open(tmp_path / "s.png") as sheet:
        assert sheet.getpixel((sheet.width // 2, sheet.height // 2)) == (24, 24, 24)


def test_tokens_are_counted_without_a_sequence_length(tmp_path):
    path = write(tmp_path / "a.npy", shard("npy", range(10)))
    assert (shown(path)["samples"], shown(path, "--sequence-length", 4)["samples"]) == (10, 2)
