import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardscope
from tests.integrations.conftest import KEPT, filtered, on_ranks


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
