"""Batches arrive as they were made, are the user's to keep, and need little of the machine."""

import collections
import resource
import threading

import numpy as np
import psutil
import pytest
import torch

from shardscope import ConfigurationError, DataLoader, StreamingDataset
from tests.formats.samples import assert_same
from tests.pipeline.support import loader_of, write_numbers

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

Pair = collections.namedtuple("Pair", ["left", "right"])


@pytest.fixture
def numbers(tmp_path):
    return StreamingDataset(write_numbers(tmp_path, [12, 12]))


def all_kinds(n):
    large = torch.arange(300_000.0).reshape(100, 1000, 3) + n
    return {
        "tensors": [
            large[::50, ::500].permute(2, 0, 1),
            torch.tensor(n),
            torch.zeros(0, 3),
            torch.tensor([n > 2]),
        ],
        "types": Pair(
            torch.full((2,), n, dtype=torch.bfloat16), torch.tensor([n + 1j]).conj().resolve_conj()
        ),
        "arrays": (
            np.frombuffer(bytes([n] * 4), "uint8"),
            np.asfortranarray(np.eye(2) * n),
            np.array(["a"], object),
        ),
        "bytes": [bytes([n]) * 100_000, bytearray([n]), "text"],
    }


def test_every_kind_of_value_arrives_as_it_was_made(numbers):
    batches = list(loader_of(numbers.map(all_kinds), 4, 1))
    assert_same([sample for batch in batches for sample in batch], [*map(all_kinds, range(24))])
    batches[0][0]["arrays"][0][0] = 9  # it is writable


def test_layouts_gradients_and_subclasses_arrive_too(numbers):
    def odd(_):
        last = torch.ones(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
        return (
            last,
            torch.eye(2).to_sparse(),
            torch.ones(1, requires_grad=True),
            torch.nn.Parameter(torch.ones(1)),
        )

    last, sparse, tracked, parameter = next(iter(loader_of(numbers, 2, 1, collate_fn=odd)))
    assert last.is_contiguous(memory_format=torch.channels_last)
    assert (sparse.to_dense().tolist(), tracked.requires_grad, type(parameter)) == (
        [[1, 0], [0, 1]],
        True,
        torch.nn.Parameter,
    )


def test_kept_batches_are_never_overwritten_and_take_no_descriptors(numbers):
    def sample(n):
        return {"image": torch.full((3, 200, 200), float(n)), "ids": [n] * 64, "raw": bytes([n]) * 70_000}

    loader = DataLoader(numbers.map(sample), 3, num_workers=2, persistent_workers=True)
    kept = list(loader)
    descriptors = psutil.Process().num_fds()
    kept += [*loader, *loader]
    assert psutil.Process().num_fds() < descriptors + 8  # for 16 more batches; other threads open a few
    for batch in kept:
        ids = batch["ids"][63].tolist()
        assert batch["image"].amin((1, 2, 3)).tolist() == batch["image"].amax((1, 2, 3)).tolist() == ids
        assert batch["raw"] == [bytes([n]) * 70_000 for n in ids]


def test_without_room_in_shared_memory_batches_take_a_slower_way(numbers, logged):
    def allow_only_small_files(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))  # a write then fails as on a full disk

    sized = numbers.map(lambda n: np.full(40_000 if n % 5 else 400_000, n, "uint8"))
    batches = list(loader_of(sized, 1, 1, worker_init_fn=allow_only_small_files))
    assert [set(array.tolist()) for (array,) in batches] == [{n} for n in range(24)]
    assert logged("has no room for the workers' batches") == 1


def test_a_function_that_cannot_reach_a_spawned_worker_is_told_the_ways_out(numbers):
    lock = threading.Lock()
    with pytest.raises(Exception, match="top level of a module"):
        list(DataLoader(numbers.filter(lambda _: lock), num_workers=1, multiprocessing_context="spawn"))


def test_a_value_that_cannot_be_pickled_is_an_error_that_names_its_field(numbers):
    loader = loader_of(numbers.map(lambda n: {"words": (w for w in "ab") if n == 6 else []}), 4, 1)
    with pytest.raises(
        ConfigurationError, match=r"batch\[2\]\['words'\], of type generator, cannot be pickled"
    ):
        list(loader)
