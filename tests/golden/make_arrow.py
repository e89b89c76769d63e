"""Wrote arrow/ with datasets 5.2.0 and pyarrow 27. It needs `datasets`, which the tests do not."""

import io
import shutil
from pathlib import Path

import datasets
from PIL import Image

FOLDER = Path(__file__).parent / "arrow"


def png(number):
    Image.new("RGB", (6, 4), (8 * number,) * 3).save(out := io.BytesIO(), "PNG")
    return {"bytes": out.getvalue(), "path": None}


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    datasets.config.DEFAULT_MAX_BATCH_SIZE = 4
    features = {
        "id": datasets.Value("int64"),
        "text": datasets.Value("string"),
        "label": datasets.ClassLabel(names=["cat", "dog"]),
        "image": datasets.Image(),
        "grid": datasets.Array2D((2, 2), "int16"),
    }
    rows = [
        {"id": n, "text": f"naïve {n}", "label": n % 2, "image": png(n), "grid": [[n, 0], [0, n]]}
        for n in range(20)
    ]
    datasets.Dataset.from_list(rows, datasets.Features(features)).save_to_disk(FOLDER, num_shards=2)
    # This leaves a cache-*.arrow among the shards.
    datasets.load_from_disk(FOLDER).filter(lambda row: row["id"] < 3)
