import itertools

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardscope
from tests.integrations.conftest import KEPT, as_first_released, filtered, on_ranks


def read(batches):
    return [number for batch in batches for number in batch.tolist()]


@pytest.mark.parametrize("options", [{}, {"partitions": 4}], ids=["stages", "partitions"])
def test_a_loader_resumes_exactly_and_its_bare_state_is_refused(numbers, tmp_path, options):
    def loader():
        return shardscope.DataLoader(filtered(numbers, uneven="keep", **options), batch_size=2)

    def resume():
        resumed = loader()
        dcp.load({"data": resumed}, checkpoint_id=tmp_path / "first")
        return read(resumed)

    def save():
        first = loader()
        batches = iter(first)
        taken = read([next(batches), next(batches)])
        dcp.save({"data": first}, checkpoint_id=tmp_path / "first")
        dcp.save({"data": first.state_dict()}, checkpoint_id=tmp_path / "bare")
        assert resume() == read(batches)
        bare = {"data": loader().state_dict()}
        dcp.load(bare, checkpoint_id=tmp_path / "bare")
        with pytest.raises(shardscope.ConfigurationError, match="the loader itself"):
            loader().load_state_dict(bare["data"])
        return taken

    taken = on_ranks(2, save)
    for ranks in (1, 4):
        assert sorted(n for each in taken + on_ranks(ranks, resume) for n in each) == KEPT


@pytest.fixture
def counted(tmp_path):
    """Makes loaders over a dataset with a length but no hashes, whose states have fingerprints."""
    (tmp_path / "tokens").mkdir()
    np.save(tmp_path / "tokens" / "0.npy", np.arange(96, dtype="uint16"))

    def loader(batch_size, state=None, steps=0):
        dataset = shardscope.StreamingDataset(
            tmp_path / "tokens", format="tokens", sequence_length=2, shuffle=True, transform=first_token
        )
        made = shardscope.DataLoader(dataset, batch_size)
        if state:
            made.load_state_dict(state)
        read(itertools.islice(made, steps))
        return made

    return loader


def first_token(sample):
    return int(sample[0])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_of_the_first_release_loads_into_a_loader_or_its_bare_state(counted, tmp_path):
    state = counted(2, steps=3).state_dict()
    assert "fingerprints" in state
    dcp.save({"data": as_first_released(state)}, checkpoint_id=tmp_path / "old")
    whole, bare = {"data": counted(2)}, {"data": counted(2).state_dict()}
    for target in (whole, bare):
        dcp.load(target, checkpoint_id=tmp_path / "old")
    assert read(whole["data"]) == read(counted(2, bare["data"])) == read(counted(2))[6:]

    # To go back to it during a run, only the loader itself will do.
    started = counted(2, steps=5)
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load({"data": started.state_dict()}, checkpoint_id=tmp_path / "old")
    dcp.load({"data": started}, checkpoint_id=tmp_path / "old")
    assert read(started) == read(counted(2))[6:]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("stored", [dict, as_first_released])
def test_a_bare_state_never_loses_its_earlier_layouts(counted, tmp_path, stored):
    moved_once = counted(3, counted(2, steps=2).state_dict(), steps=2).state_dict()
    moved_twice = counted(4, moved_once, steps=2).state_dict()
    dcp.save({"data": stored(moved_twice)}, checkpoint_id=tmp_path / "bare")
    for earlier in (None, moved_once):
        loader = counted(3, earlier)
        bare = {"data": loader.state_dict()}
        with pytest.raises((dcp.CheckpointException, shardscope.ConfigurationError), match=r"Missing|itself"):
            dcp.load(bare, checkpoint_id=tmp_path / "bare")
            loader.load_state_dict(bare["data"])
        dcp.load({"data": loader}, checkpoint_id=tmp_path / "bare")
        assert read(loader) == read(counted(3, moved_twice))


def test_partitions_give_the_same_weights_on_any_ranks_with_accumulation(numbers):
    def train():
        dataset = filtered(numbers, partitions=4).map(lambda n: torch.randn(3) + n / 48).repeat()
        batches, accumulated = iter(shardscope.DataLoader(dataset, 2)), 4 // dist.get_world_size()
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(10):
            optimizer.zero_grad()
            for _ in range(accumulated):
                ((model(next(batches)) - 1).square().mean() / accumulated).backward()
            optimizer.step()
        return model.module.weight[0].tolist()

    one, two, four = (on_ranks(ranks, train)[0] for ranks in (1, 2, 4))
    assert two == pytest.approx(one, abs=1e-5) and four == pytest.approx(one, abs=1e-5)
