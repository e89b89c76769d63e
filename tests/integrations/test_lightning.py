import collections

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops import fetchers
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

import shardscope
from shardscope.pytorch.lightning import ShardscopeCallback
from tests.examples.conftest import number_of
from tests.examples.lightning_job import Recorder, trainer
from tests.integrations.conftest import KEPT, as_first_released, filtered, on_ranks, steps_counted

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def test_states_of_ranks_are_merged_and_resume_on_any_ranks(numbers, tmp_path):
    def fit(dataset, *callbacks, checkpoint=None):
        model, ranks = Recorder(), dist.get_world_size()
        options = {"devices": ranks, "strategy": "ddp", "plugins": TorchElasticEnvironment(), "max_epochs": 2}
        fitting = trainer(ShardscopeCallback(), *callbacks, **options)
        fitting.fit(model, shardscope.DataLoader(dataset, 2), ckpt_path=checkpoint)
        return model.seen

    def saving(folder):
        return ModelCheckpoint(tmp_path / folder, "{step}", save_top_k=-1, every_n_train_steps=3)

    def resume(step=3):
        return fit(filtered(numbers, uneven="pad"), checkpoint=tmp_path / "stages" / f"step={step}.ckpt")

    def resume_from_states_by_rank():
        """The first release stored a list of all ranks' states beside that of rank 0."""
        options = {"shuffle": True, "transform": number_of, "manifest": False, "batches_per_epoch": 4}
        whole = fit(shardscope.StreamingDataset(numbers, **options), saving("plain"))
        loader = shardscope.DataLoader(shardscope.StreamingDataset(numbers, **options), 2)
        loader.seek(3)
        by_rank = [None, None]
        dist.all_gather_object(by_rank, [as_first_released(loader.state_dict())])
        checkpoint = torch.load(tmp_path / "plain" / "step=3.ckpt")
        path = tmp_path / f"{dist.get_rank()}.ckpt"
        checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = by_rank[0]
        torch.save(checkpoint | {"shardscope_states_by_rank": by_rank}, path)
        assert fit(shardscope.StreamingDataset(numbers, **options), checkpoint=path) == whole[3:]

    def save():
        whole = fit(filtered(numbers, uneven="pad"), saving("stages"))
        for step in range(3, len(whole), 3):
            assert resume(step) == whole[step:], step
        resume_from_states_by_rank()
        return whole[:3]

    taken = [step for rank in on_ranks(2, save) for step in rank]
    (rest,) = on_ranks(1, resume)
    for epoch in range(2):
        assert sorted(n for at, batch in taken + rest if at == epoch for n in batch) == KEPT
    padded = [step for rank in on_ranks(3, resume) for step in rank]  # which may repeat some
    assert {n for at, batch in taken + padded if at == 0 for n in batch} == set(KEPT)


@pytest.mark.parametrize("watched", [False, True])
def test_lost_time_is_summed_over_lightnings_own_steps(numbers, watched):
    def fit():
        dataset = shardscope.StreamingDataset(numbers, transform=number_of)
        loader = torch.utils.data.DataLoader(dataset, 6) if watched else shardscope.DataLoader(dataset, 6)
        fitting = trainer(max_epochs=3, accumulate_grad_batches=3)
        fitting.fit(Recorder(), shardscope.watch(loader) if watched else loader)
        return fitting.global_step, steps_counted()

    # An epoch's 8 batches make 3 steps. The very last is short, and only a further pass would close it.
    assert on_ranks(1, fit) == [(9, 8)]


def test_a_lightning_that_keeps_its_batches_elsewhere_gets_a_warning(numbers, warned, monkeypatch):
    def fit():
        trainer(ShardscopeCallback(), max_steps=2).fit(
            Recorder(), shardscope.DataLoader(filtered(numbers), 2)
        )

    class Moved(fetchers._PrefetchDataFetcher):
        def __init__(self):
            super().__init__()
            self.batches = collections.UserList()

    fit()
    assert not warned
    monkeypatch.setattr("lightning.pytorch.loops.utilities._PrefetchDataFetcher", Moved)
    fit()
    assert any("may leave out a batch" in line for line in warned)


def test_a_lightning_that_keeps_loader_states_elsewhere_gets_a_warning(
    numbers, tmp_path, warned, monkeypatch
):
    fitting = trainer(ShardscopeCallback(), max_steps=2)
    fitting.fit(Recorder(), shardscope.DataLoader(filtered(numbers), 2))
    fitting.save_checkpoint(tmp_path / "known.ckpt")
    fitting.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    assert not warned
    usual = fitting.fit_loop.on_save_checkpoint
    monkeypatch.setattr(fitting.fit_loop, "on_save_checkpoint", lambda: {"moved": usual()})
    fitting.save_checkpoint(tmp_path / "moved.ckpt")
    assert "its checkpoints lack the loader's place" in warned.pop()
