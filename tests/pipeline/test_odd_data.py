"""Empty shards, empty epochs, and samples that do not go together in a batch."""

import datetime

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import default_collate

from shardscope import ConfigurationError, DataLoader, ShardscopeError, StreamingDataset, mix
from shardscope.testing import tar_bytes
from tests.pipeline.support import flat, loader_of, with_states, write_numbers

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def unindexed(folder, counts, first=0, **options):
    return StreamingDataset(write_numbers(folder, counts, first, indexed=False), **options)


@pytest.mark.parametrize("staged", [False, True])
def test_a_worker_with_only_an_empty_shard_loses_nothing_of_a_mix(tmp_path, staged):
    small, large = unindexed(tmp_path / "small", [10, 0]), unindexed(tmp_path / "large", [50, 50], 100)
    blend = mix({small.filter(lambda n: True) if staged else small: 1, large: 1}, until="all")
    batches, states = with_states(loader_of(blend, 10, 2))
    assert set(flat(batches)) == {*range(10), *range(100, 200)}
    assert list(loader_of(blend, 10, 2, states[7])) == batches[7:]


def test_a_rank_with_only_an_empty_shard_still_takes_its_steps(tmp_path):
    (tmp_path / "0.tar").write_bytes(tar_bytes([{"__key__": "a", "cls": b"1"}]))
    (tmp_path / "1.tar").write_bytes(tar_bytes([]))
    dataset = StreamingDataset(tmp_path, batches_per_epoch=4, rank=1, world_size=2)
    assert [*map(len, loader_of(dataset, 2))] == [2] * 4


def test_a_source_with_no_samples_at_all_is_named(tmp_path):
    with pytest.raises(ConfigurationError, match=r"'none' .* gives nothing: its shards are empty"):
        list(mix({unindexed(tmp_path / "none", [0]): 1, unindexed(tmp_path / "some", [9]): 1}, until="all"))


@pytest.mark.parametrize(
    ("counts", "keep", "options", "cause"),
    [
        ([0], None, {}, "its shards hold no samples"),
        ([5], lambda n: False, {}, "its stages keep no sample"),
        ([2], None, {"drop_last": True}, "drop_last=True"),
    ],
)
def test_an_epoch_without_batches_says_why(tmp_path, logged, counts, keep, options, cause):
    dataset = unindexed(tmp_path, counts)
    assert list(loader_of(dataset.filter(keep) if keep else dataset, 3, **options)) == []
    logged(f"This epoch has no batches. The cause: {cause}")


@pytest.mark.parametrize(
    ("odd", "usual", "message"),
    [
        (None, 1, "it is None.*Fill it in"),
        (datetime.date(2024, 1, 1), 1, "of type date.*make it a number"),
        (np.zeros(3), np.zeros(2), r"shape \(3,\).*but in 'line 1' of .* shape \(2,\).*pads them"),
        (np.zeros((2, 2)), np.zeros((2, 2, 3)), r"same dimensions.*convert\('RGB'\)\. \("),
        ([1, 2, 3], [1, 2], "a list of 3 items"),
        (Image.new("L", (1, 1)), np.zeros(1), "Resize the image"),
        ({"b": 1}, {"a": 1}, r"a dict with the fields \['b'\]"),
    ],
    ids=["None", "date", "shape", "grey", "length", "image", "fields"],
)
def test_a_collate_error_names_the_field_the_sample_and_the_fix(tmp_path, odd, usual, message):
    dataset = unindexed(
        tmp_path, [4], transform=lambda n: {"n": n, "meta": ({"x": odd if n == 2 else usual},)}
    )
    where = r"field \['meta'\]\[0\]\['x'\] of the sample 'line 3' of .*000\.jsonl.*"
    with pytest.raises(ShardscopeError, match=where + message) as caught:
        list(DataLoader(dataset, 4, num_workers=odd is None))
    assert isinstance(caught.value, TypeError) and isinstance(caught.value, RuntimeError)
    with pytest.raises(Exception, match=where):  # as a note on the error of the user's own function
        list(DataLoader(dataset, 4, collate_fn=lambda samples: default_collate(samples)))
