import contextlib
import random

import pyarrow as pa
import pytest

import shardscope
from tests.formats.samples import GOLDEN, arrow_bytes, assert_same, cut_small, picture, read, warnings_noted
from tests.sources.support import write

SAVED = GOLDEN.parent / "arrow"
ROWS = [{"id": n, "kind": "abc"[n % 3], "tags": ["t"] * (n % 4)} for n in range(50)]
TABLE = pa.Table.from_pylist(ROWS).set_column(
    1, "kind", pa.array([r["kind"] for r in ROWS]).dictionary_encode()
)


def test_what_datasets_saves_is_read_without_the_results_that_it_caches():
    rows = read(SAVED, decode=True)
    assert len(rows) == 20
    for n, row in enumerate(rows):
        assert_same(
            row,
            {"id": n, "text": f"naïve {n}", "label": n % 2, "image": picture(n), "grid": [[n, 0], [0, n]]},
        )
    assert read(SAVED, columns=["label", "id"])[3] == {"label": 1, "id": 3}
    with pytest.raises(shardscope.ConfigurationError, match="no column 'txt'"):
        read(SAVED, columns=["txt"])


@pytest.mark.parametrize(
    "options", [{}, {"compression": "lz4"}, {"compression": "zstd"}, {"use_legacy_format": True}]
)
@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_streams_and_files_give_their_rows_from_any_microshard(new, options, tmp_path, monkeypatch):
    cut_small(monkeypatch, 600)
    dataset = shardscope.StreamingDataset(write(tmp_path / "a.arrow", arrow_bytes(TABLE, 4, new, **options)))
    assert len(dataset.view.microshards) > 3
    assert list(dataset) == ROWS


@pytest.mark.parametrize("deltas", [False, True])
def test_a_dictionary_that_changes_along_a_stream_is_followed(deltas, tmp_path, monkeypatch):
    cut_small(monkeypatch, 300)
    words = [["a", "b"], ["a", "b", "c"], ["a", "b", "c", "d"], ["z"], ["z"], ["z", "y"], ["z", "y"]]
    table = pa.table({"word": pa.chunked_array([pa.array(each).dictionary_encode() for each in words])})
    path = write(tmp_path / "a.arrow", arrow_bytes(table, 9, emit_dictionary_deltas=deltas))
    assert read(path) == table.to_pylist()


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_damage_gives_our_own_error_and_a_cut_never_passes_in_silence(new, tmp_path, monkeypatch):
    data, chance, warnings = arrow_bytes(TABLE, 20, new), random.Random(0), warnings_noted(monkeypatch)
    for at in range(8, len(data), 24):
        warnings.clear()
        with contextlib.suppress(shardscope.ShardscopeError):
            rows = read(write(tmp_path / "a.arrow", data[:at]))
            assert rows == ROWS[: len(rows)] and "no end mark" in warnings[0]
        flipped = bytearray(data)
        flipped[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        with contextlib.suppress(shardscope.ShardscopeError):
            read(write(tmp_path / "a.arrow", flipped))
    with pytest.raises(shardscope.CorruptDataError):
        read(write(tmp_path / "a.arrow", arrow_bytes(TABLE, 20) * 2))


def test_an_arrow_file_among_other_shards_does_not_keep_them_from_being_read(tmp_path):
    write(tmp_path / "notes.feather", arrow_bytes(TABLE, 20, pa.ipc.new_file))
    write(tmp_path / "a.jsonl", b"1\n")
    assert read(tmp_path) == [1]
    assert read(tmp_path, format="arrow") == ROWS
