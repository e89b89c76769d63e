"""Wrote the files beside this one, and `pins.json`, with release 431f8fe. Never run it again.

python -m tests.golden.layouts.make
"""

import gzip
import io
import json
import lzma
import struct
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from tests.formats.test_pinned import CASES, LAYOUTS, measure


def store(name, data):
    (LAYOUTS / name).parent.mkdir(exist_ok=True)
    (LAYOUTS / name).write_bytes(data)


def archive(count):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for number in range(count):
            for field, data in (("cls", b"%d" % number), ("txt", b"word " * (number * 37 % 150))):
                member = tarfile.TarInfo(f"{number:03}.{field}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def make_data():
    store("tar/0.tar", archive(16))
    store("tar/1.tar", archive(0))
    store("tar-cut/0.tar", archive(4)[:6900])
    store("tar-compressed/0.tar.gz", gzip.compress(archive(16), mtime=0))
    store("tar-compressed/1.tar.zst", zstandard.compress(archive(9)))
    store("tar-compressed/2.tar.xz", lzma.compress(archive(5)))
    lines = "".join(json.dumps({"id": n, "text": "word " * (n % 7)}) + "\n" * (1 + n % 2) for n in range(40))
    store("jsonl/0.jsonl", lines.encode())
    store("jsonl/1.jsonl", b"")
    store("jsonl/2.jsonl.gz", gzip.compress(lines.encode(), mtime=0))

    noise = np.random.default_rng(0)
    rows = [
        {"id": n, "blob": noise.bytes(900), "tags": ["t"] * (n % 3), "kind": "ab"[n % 2]} for n in range(24)
    ]
    for number, part in enumerate((slice(24), slice(0), slice(2))):
        buffer = io.BytesIO()
        pq.write_table(pa.Table.from_pylist(rows)[part], buffer, row_group_size=10, write_statistics=False)
        store(f"parquet/{number}.parquet", buffer.getvalue())

    tokens = np.arange(300, dtype="<u2")
    np.save(buffer := io.BytesIO(), tokens)
    store("npy/0.npy", buffer.getvalue())
    store("raw/0.bin", tokens.tobytes())
    store("raw/1.bin", b"")
    store("megatron/text_document.bin", tokens.tobytes())
    head = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, 2, 3)
    store("megatron/text_document.idx", head + struct.pack("<2i2q3q", 100, 200, 0, 200, 0, 1, 2))


if __name__ == "__main__":
    make_data()
    pins = []
    for case in CASES:
        with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
            pins.append(f"{json.dumps(case)}: {json.dumps(measure(case, Path(scratch), patch))}")
    (LAYOUTS / "pins.json").write_text("{\n" + ",\n".join(pins) + "\n}\n")
