"""`device=` and `pin_memory=`, against a simulated GPU. `benchmarks/gpu.py` checks them on a real one."""

import collections
import dataclasses
import itertools
import threading
import types

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from shardscope import ConfigurationError, DataLoader, StreamingDataset
from shardscope.pytorch.pinned import PinnedStock
from shardscope_telemetry.wire.status import live
from tests.pipeline.support import stored, write_numbers
from tests.support import wait_until
from tests.support.gpu import SimulatedGpu

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    tensor: torch.Tensor


class Wrapping(collections.abc.MutableMapping):
    def __init__(self, **fields):
        self.fields = fields

    def __getitem__(self, key):
        return self.fields[key]

    def __setitem__(self, key, value):
        self.fields[key] = value

    def __iter__(self):
        return iter(self.fields)

    def __len__(self):
        return len(self.fields)

    __delitem__ = None


class MovesItself:
    def to(self, device):
        self.device = device


@pytest.fixture
def gpu(monkeypatch):
    return SimulatedGpu().install(monkeypatch)


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    return write_numbers(tmp_path_factory.mktemp("numbers"), [12] * 4)


def large(number):
    return torch.full((100, 100), number, dtype=torch.float32).t()


def values(batch):
    assert (batch == batch[:, :1, :1]).all()
    return batch[:, 0, 0].int().tolist()


def until_next_is_ready():
    producers = [each for each in live.get().producers if each.number is not None]
    wait_until(lambda: all(each.ready() for each in producers))


def of_every_shape(samples):
    def new():
        return torch.tensor(samples)

    shared, plain = new(), types.SimpleNamespace(tensor=new())
    plain.itself = plain
    return {
        "tensors": [shared, (new(), Pair(new(), Frozen(new()))), collections.UserDict(a=new()), plain],
        "more": collections.deque([Wrapping(a=new()), collections.defaultdict(list, a=new())]),
        "again": shared,
        "others": ["text", b"bytes", None, np.array(samples), MovesItself()],
    }


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_of_any_shape_arrive_on_the_device_and_keep_their_types(gpu, numbers, workers):
    def loader(**options):
        return DataLoader(StreamingDataset(numbers), 8, num_workers=workers, **options)

    batches = list(loader(collate_fn=of_every_shape, device="cuda:1"))
    for batch, samples in zip(batches, loader(collate_fn=list), strict=True):
        shared, (inner, pair), user_dict, plain = batch["tensors"]
        wrapping, defaults = batch["more"]
        found = [shared, inner, pair.left, pair.right.tensor, user_dict["a"], plain.tensor]
        for tensor in [*found, wrapping["a"], defaults["a"]]:
            assert tensor.is_on_gpu and tensor.tolist() == samples
        assert batch["again"] is shared
        assert (type(user_dict), type(wrapping), defaults["absent"]) == (collections.UserDict, Wrapping, [])
        *same, array, moved = batch["others"]
        assert (same, array.tolist(), moved.device) == (["text", b"bytes", None], samples, gpu.where)
    assert gpu.threads == {threading.main_thread()}


def test_any_other_device_and_any_dataset_are_served_too(gpu):
    def collate(rows):
        return Wrapping(rows=torch.stack(rows), packed=pack_sequence(rows), sparse=rows[0].to_sparse())

    rows = list(torch.arange(12.0).view(4, 3))
    own = collate(rows)
    (batch,) = DataLoader(rows, 4, collate_fn=lambda _: own, device="meta")
    assert batch["rows"].is_meta and batch["packed"].data.is_meta and batch["sparse"].is_meta
    assert batch["packed"].batch_sizes.is_cpu and own["rows"].is_cpu
    first, second = DataLoader(rows, 2, device="cuda:1")
    assert first.is_on_gpu and torch.cat([first, second]).tolist() == own["rows"].tolist()


@pytest.mark.parametrize("filtered", [False, True])
def test_the_next_batch_is_copied_during_the_step_and_the_state_does_not_count_it(gpu, numbers, filtered):
    def loader(**options):
        dataset = StreamingDataset(numbers, shuffle=True)
        return DataLoader(
            (dataset.filter(bool) if filtered else dataset).map(large), 2, num_workers=2, **options
        )

    plain, placed = loader(), loader(device="cuda:1")
    expected = [(values(batch), stored(plain)) for batch in plain]
    got, ahead = [], []
    for batch in placed:
        got.append((batch, stored(placed)))
        ahead.append(gpu.calls.count("start_copies") - len(got))
        if len(got) < 12:
            until_next_is_ready()
    assert [(values(batch), state) for batch, state in got] == expected
    assert set(ahead[1:12]) == {1} and max(ahead) == 1
    assert gpu.threads == {threading.main_thread()}


def test_a_batch_that_the_device_has_no_room_for_is_not_counted_as_received(gpu, numbers, monkeypatch):
    def no_room(pinned):
        raise torch.OutOfMemoryError

    loader = DataLoader(StreamingDataset(numbers), 4, num_workers=1, device="cuda:1")
    seen = []
    with pytest.raises(torch.OutOfMemoryError), monkeypatch.context() as patch:
        for batch in loader:
            seen += batch.tolist()
            patch.setattr(gpu, "start_copies", no_room)
    loader.load_state_dict(loader.state_dict())
    assert seen + torch.cat(list(loader)).tolist() == list(range(48))


def test_a_collate_fn_may_fill_one_pinned_buffer_again_and_again(gpu, numbers):
    buffer = gpu.allocate(4)
    loader = DataLoader(
        StreamingDataset(numbers),
        4,
        collate_fn=lambda rows: buffer.copy_(torch.tensor(rows)),
        device="cuda:1",
    )
    assert torch.cat(list(loader)).tolist() == list(range(48))
    assert gpu.pinned_anew == 12


@pytest.mark.parametrize("device", ["gpu", "cuda:64", "xla", 1.5])
def test_a_device_that_is_not_there_is_refused_at_once(numbers, device):
    with pytest.raises(ConfigurationError, match="device="):
        DataLoader(StreamingDataset(numbers), device=device)


def pretend_an_accelerator(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))


class Pinnable(list):
    def pin_memory(self):
        return "pinned", list(self)


@pytest.mark.parametrize("workers", [0, 1])
def test_pin_memory_calls_a_batchs_own_method_where_it_can_and_otherwise_warns(numbers, monkeypatch, workers):
    loader = DataLoader(
        StreamingDataset(numbers), 48, num_workers=workers, pin_memory=True, collate_fn=Pinnable
    )
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="pin_memory"):
        assert list(loader) == [list(range(48))]
    pretend_an_accelerator(monkeypatch)
    assert list(loader) == [("pinned", list(range(48)))]


@pytest.mark.parametrize("option", [{"pin_memory": True}, {"device": "cuda:1"}])
def test_large_tensors_are_received_straight_into_pinned_memory(gpu, numbers, monkeypatch, option):
    pretend_an_accelerator(monkeypatch)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: gpu.pinned(tensor, may_change=False))
    dataset = StreamingDataset(numbers).map(lambda number: (large(number), large(number).numpy())).repeat()
    batches = list(
        itertools.islice(DataLoader(dataset, None, num_workers=1, collate_fn=tuple, **option), 480)
    )
    assert [(tensor.mean(), array.mean()) for tensor, array in batches] == [(n, n) for n in range(48)] * 10
    assert {tensor.stride() for tensor, _ in batches} == {(1, 100)}
    assert gpu.pinned_anew < 120  # those that came before there was a stock
    assert gpu.calls.count("allocate") == 480 and gpu.threads == {threading.main_thread()}


def test_the_stock_of_pinned_memory_serves_changing_sizes_and_does_not_grow(gpu):
    stock, sizes = PinnedStock(), np.random.default_rng(0).integers(1000, 3000, 200).tolist()
    misses = 0
    for size in sizes + [50_000] * 20:
        (buffer,) = stock.take([size])
        assert buffer is None or len(buffer) == size
        misses += buffer is None
        stock.refill()
    assert misses < 12
    assert [each is not None for each in stock.take([50_000, 50_000, 1000])] == [True, False, False]
