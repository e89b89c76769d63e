"""A worker that dies is replaced, and the trainer gets the same batches."""

import multiprocessing
import os
import random
import signal

import pytest

import shardscope
from shardscope import StreamingDataset, mix
from tests.pipeline.support import flat, loader_of, take, write_numbers

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def kill_a_worker(draw):
    workers = [
        each for each in multiprocessing.active_children() if each.name.startswith("shardscope-worker")
    ]
    os.kill(draw.choice(workers).pid, signal.SIGKILL)


def deadly(number):
    return os.kill(os.getpid(), signal.SIGKILL) if number == 25 else number


@pytest.mark.parametrize("manifest", [None, False])
@pytest.mark.parametrize("kind", ["plain", "persistent", "stages", "partitions"])
def test_workers_killed_at_random_change_no_batch_and_no_draw(tmp_path, manifest, kind):
    folder = write_numbers(tmp_path, [500] * 4)

    def loader():
        dataset = StreamingDataset(
            folder, shuffle=True, manifest=manifest, transform=lambda n: (n, random.random())
        )
        if kind == "partitions":
            dataset = mix({dataset: 1}, until="forever", partitions=4, block_bytes=9000)
        if kind in ("stages", "partitions"):
            dataset = dataset.filter(lambda _: random.random() < 0.9)
        return loader_of(dataset, 4, 2, persistent_workers=kind == "persistent")

    calm, before, seen, draw = take(loader(), 400), shardscope.stats(), [], random.Random(0)
    for step, batch in zip(range(400), loader(), strict=False):
        seen.append(batch)
        if step in (0, 200):  # further apart, and from the end, than the workers can be ahead
            kill_a_worker(draw)
    assert seen == calm
    assert (shardscope.stats() - before).worker_restarts == 2


ONE_BY_ONE = ("transform", "filter")
DEADLY = {
    "transform": lambda folder, **options: (StreamingDataset(folder, transform=deadly, **options), list),
    "filter": lambda folder, **options: (
        StreamingDataset(folder, **options).filter(lambda n: deadly(n) >= 0),
        list,
    ),
    "map_batches": lambda folder, **options: (
        StreamingDataset(folder, **options).map_batches(lambda ns: [*map(deadly, ns)]),
        list,
    ),
    "collate_fn": lambda folder, **options: (
        StreamingDataset(folder, **options),
        lambda ns: [*map(deadly, ns)],
    ),
}


@pytest.mark.parametrize("where", DEADLY)
def test_a_sample_that_kills_its_worker_three_times_is_named_or_skipped(tmp_path, logged, where):
    folder = write_numbers(tmp_path / where, [20, 20])
    dataset, collate = DEADLY[where](folder)
    with pytest.raises(
        shardscope.TransformError, match=r"'line 6' of .*001\.jsonl has killed its worker 3 times.*SIGKILL"
    ):
        list(loader_of(dataset, 4, 2, collate_fn=collate))
    logged(f'signal=SIGKILL sample="line {6 if where in ONE_BY_ONE else ""}')
    (dataset, collate), before = DEADLY[where](folder, on_error="skip"), shardscope.stats()
    assert sorted(flat(loader_of(dataset, 4, 2, collate_fn=collate))) == [n for n in range(40) if n != 25]
    assert (shardscope.stats() - before).worker_restarts == (3 if where in ONE_BY_ONE else 6)


@pytest.mark.parametrize("where", ["flat_map", "map", "collate_fn"])
def test_skipping_a_killer_that_has_given_outputs_loses_no_other(tmp_path, where):
    def step(name, frame):
        return deadly(25) if name == where and frame == (25, 18) else frame

    def frames(n):
        return (step("flat_map", (n, at)) for at in range(19))

    dataset = StreamingDataset(write_numbers(tmp_path, [40]), on_error="skip").flat_map(frames)
    dataset = dataset.map(lambda frame: step("map", frame))
    loader = loader_of(dataset, 4, 1, collate_fn=lambda batch: [step("collate_fn", each) for each in batch])
    assert flat(loader) == [(n, at) for n in range(40) for at in range(19) if (n, at) != (25, 18)]


def test_skipping_a_packed_sequence_that_kills_loses_no_other(tmp_path):
    def first_token(packed):
        return deadly(int(packed["input_ids"][0]))

    documents = StreamingDataset(write_numbers(tmp_path, [3]), on_error="skip")
    packed = documents.map(lambda n: list(range(20 * n, 20 * n + 20))).pack(5).map(first_token)
    assert flat(loader_of(packed, 1, 1)) == [n for n in range(0, 60, 5) if n != 25]


def test_a_worker_that_never_gets_as_far_as_a_batch_is_an_error(tmp_path):
    loader = loader_of(
        StreamingDataset(write_numbers(tmp_path, [5])), 1, 1, worker_init_fn=lambda _: os._exit(7)
    )
    with pytest.raises(RuntimeError, match=r"DataLoader worker 0 has died 6 times.*exited with code 7"):
        list(loader)


def test_an_error_in_a_worker_keeps_its_type_and_shows_where_it_was_raised(tmp_path):
    class NoPickleError(Exception):
        pass

    def fail(error):
        def init(worker):
            raise error

        return list(loader_of(StreamingDataset(tmp_path), 1, 1, worker_init_fn=init))

    write_numbers(tmp_path, [5])
    with pytest.raises(KeyError, match="lost") as caught:
        fail(KeyError("lost"))
    assert "in init" in str(caught.value.__cause__)
    with pytest.raises(RuntimeError, match="NoPickleError: local"):
        fail(NoPickleError("local"))
