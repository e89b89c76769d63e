import contextlib
import datetime
import decimal
import random
import struct

import pyarrow as pa
import pytest

import shardscope
from tests.formats.samples import GOLDEN, arrow_bytes, assert_same, cut_small, picture, read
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


def wrapped(leaf):
    """Four values, and the same inside each kind of container."""
    offsets, codes = pa.array([0, 1, 1, 3, 4], "int32"), pa.array([0, 1, 0, 0], "int8")
    other, indices = pa.array(list("wxyz")), pa.array([3, None, 0, 3])
    columns = {
        "plain": leaf,
        "list": pa.ListArray.from_arrays(offsets, leaf),
        "large": pa.LargeListArray.from_arrays(offsets, leaf),
        "fixed": pa.FixedSizeListArray.from_arrays(leaf, 1),
        "struct": pa.StructArray.from_arrays([leaf], ["a"], mask=pa.array([False, True, False, False])),
        "map": pa.MapArray.from_arrays(offsets, other, leaf),
        "dictionary": pa.DictionaryArray.from_arrays(indices, leaf),
        "runs": pa.Array.from_buffers(
            pa.run_end_encoded(pa.int64(), leaf.type), 4, [None], 0, children=[pa.array([1, 4]), leaf[:2]]
        ),
        "sparse": pa.UnionArray.from_sparse(codes, [leaf, other]),
        "dense": pa.UnionArray.from_dense(codes, pa.array([0, 0, 1, 2], "int32"), [leaf, other]),
    }
    if hasattr(pa, "ListViewArray"):  # from pyarrow 16
        columns["view"] = pa.ListViewArray.from_arrays([2, 0, 1, 0], [2, 3, 0, 1], leaf)
    return columns


LEAVES = {
    "part of a day": pa.array([1, 86_400_001, None, 5]).view(pa.date64()),
    "too many digits": pa.array(map(decimal.Decimal, (12345, 1, 2, 3)), pa.decimal128(9)).view(
        pa.decimal128(2)
    ),
    "times": pa.array([datetime.datetime(2020, 1, day) for day in (1, 2, 3, 4)]),
    "numbers": pa.array([[1], None, [], [2, 3]]),
    "words": pa.array(["a", "b", "a", None]).dictionary_encode(),
    "views": pa.array(["a" * 20, "b", "", None], getattr(pa, "string_view", pa.string)()),
}


@pytest.mark.parametrize("leaf", LEAVES)
@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_what_pyarrow_reads_has_the_same_values(leaf, new, tmp_path):
    columns = wrapped(LEAVES[leaf])
    if leaf == "words":  # Arrow cannot store a dictionary directly in another
        columns["dictionary"] = pa.DictionaryArray.from_arrays([1, 0, 3, 3], columns["list"])
    table = pa.table(columns)
    assert read(write(tmp_path / "a.arrow", arrow_bytes(table, 4, new))) == table.to_pylist()


def test_an_offset_outside_its_buffer_is_damage_even_beside_odd_values(tmp_path):
    data = arrow_bytes(pa.table({"a": wrapped(LEAVES["part of a day"])["list"]}), 4)
    damaged = data.replace(struct.pack("<5i", 0, 1, 1, 3, 4), struct.pack("<5i", 0, 1, 99999, 3, 4))
    with pytest.raises(shardscope.CorruptDataError, match="ffset"):
        read(write(tmp_path / "a.arrow", damaged))


def marked_big_endian(flatbuffer, schema_field):
    """pyarrow writes only its own order, so the schema gets new fields, whose first points to a 1."""
    data = bytearray(flatbuffer)

    def place(table, field):
        return struct.unpack_from(
            "<H", data, table - struct.unpack_from("<i", data, table)[0] + 4 + 2 * field
        )[0]

    (root,) = struct.unpack_from("<I", data)
    pointer = root + place(root, schema_field)
    schema = pointer + struct.unpack_from("<I", data, pointer)[0]
    columns = place(schema, 1)
    struct.pack_into("<i", data, schema, schema - len(data))
    return data + struct.pack("<4Hq", 8, 8, len(data) + 8 - schema, columns, 1)


def test_big_endian_data_has_its_values(tmp_path):
    swapped = pa.table({"a": pa.array([1 << 24, 2 << 24], "int32")})
    stream, file = (arrow_bytes(swapped, 4, new) for new in (pa.ipc.new_stream, pa.ipc.new_file))
    end = 8 + struct.unpack_from("<i", stream, 4)[0]
    head = marked_big_endian(stream[8:end], 2)
    stream = stream[:4] + struct.pack("<i", len(head)) + head + stream[end:]
    start = -10 - struct.unpack_from("<i", file, -10)[0]
    footer = marked_big_endian(file[start:-10], 1)
    file = file[:start] + footer + struct.pack("<i", len(footer)) + file[-6:]
    for name, data in [("stream.arrow", stream), ("file.arrow", file)]:
        assert read(write(tmp_path / name, data)) == [{"a": 1}, {"a": 2}]


def test_fields_of_one_name_are_all_kept(tmp_path):
    pair = pa.StructArray.from_arrays([pa.array([[1]]), pa.array(["b"])], ["x", "x"])
    table = pa.Table.from_arrays([pa.array([0]), pair], ["a", "a"])
    rows = read(write(tmp_path / "a.arrow", arrow_bytes(table, 4)))
    assert rows == [{"a.1": 0, "a": {"x.1": [1], "x": "b"}}]


@pytest.mark.parametrize("deltas", [False, True])
def test_a_dictionary_that_changes_along_a_stream_is_followed(deltas, tmp_path, monkeypatch):
    cut_small(monkeypatch, 300)
    words = [["a", "b"], ["a", "b", "c"], ["a", "b", "c", "d"], ["z"], ["z"], ["z", "y"], ["z", "y"]]
    table = pa.table({"word": pa.chunked_array([pa.array(each).dictionary_encode() for each in words])})
    path = write(tmp_path / "a.arrow", arrow_bytes(table, 9, emit_dictionary_deltas=deltas))
    assert read(path) == table.to_pylist()


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_damage_gives_our_own_error_and_so_does_any_cut(new, tmp_path):
    data, chance = arrow_bytes(TABLE, 20, new), random.Random(0)
    for at in range(8, len(data), 8):
        with pytest.raises(shardscope.CorruptDataError):
            read(write(tmp_path / "a.arrow", data[:at]))
        flipped = bytearray(data)
        flipped[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        with contextlib.suppress(shardscope.ShardscopeError):
            read(write(tmp_path / "a.arrow", flipped))
    with pytest.raises(shardscope.CorruptDataError):
        read(write(tmp_path / "a.arrow", arrow_bytes(TABLE, 20) * 2))


def test_an_arrow_file_among_other_shards_asks_which_to_read(tmp_path):
    write(tmp_path / "more.feather", arrow_bytes(TABLE, 20, pa.ipc.new_file))
    write(tmp_path / "a.jsonl", b"1\n")
    with pytest.raises(shardscope.ConfigurationError, match="jsonl and arrow"):
        read(tmp_path)
    assert read(tmp_path, format="jsonl") == [1]
    assert read(tmp_path, format="arrow") == ROWS
