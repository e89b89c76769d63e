import pytest

from shardscope_telemetry import identity
from tests.conftest import apply
from tests.support import free_port
from tests.telemetry.jobs import job, told


def slurm(task=0, tasks=1, local=0, nodes=1):
    names = ("JOB_ID", "PROCID", "STEP_NUM_TASKS", "LOCALID", "JOB_NUM_NODES")
    return {f"SLURM_{n}": str(value) for n, value in zip(names, (7, task, tasks, local, nodes), strict=True)}


def lightning(node, local, size):
    return {"NODE_RANK": str(node), "LOCAL_RANK": str(local), "WORLD_SIZE": str(size)}


LAUNCHES = {
    "lightning alone": (lightning(0, 2, 4), (2, 4, 2)),
    "lightning in one slurm task": (slurm() | lightning(0, 3, 4), (3, 4, 3)),
    "lightning in a slurm task a node": (slurm(1, 2, nodes=2) | lightning(1, 3, 8), (7, 8, 3)),
    "lightning in a slurm step a node": (slurm(nodes=3) | lightning(2, 1, 12), (9, 12, 1)),
    "lightning's spawn in a slurm task": (slurm() | {"LOCAL_RANK": "1"}, (0, 1, 1)),
    "srun": (slurm(5, 8, 1, nodes=2), (5, 8, 1)),
    "srun on uneven nodes, with copies": (slurm(5, 8, 0, nodes=2) | lightning(1, 0, 8), (5, 8, 0)),
    "torchrun in a slurm task": (slurm(1, 2, nodes=2) | lightning(1, 2, 8) | {"RANK": "6"}, (6, 8, 2)),
    "a batch script without srun": (slurm() | {"SLURM_NTASKS": "8"}, (0, 1, 0)),
}


@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_process_knows_its_rank_the_world_size_and_its_local_rank(monkeypatch, launch):
    variables, wanted = LAUNCHES[launch]
    apply(monkeypatch, variables)
    assert identity.placement() == identity.Placement(*wanted)


def test_a_rank_that_lightning_starts_under_slurm_serves_on_its_own_port_with_its_own_label():
    port = free_port()
    code = f"url = shardscope.observe({port - 2}); tell([url, page(url)])"
    url, page = told(job(code, env=slurm() | lightning(0, 2, 4)))
    assert f":{port}/" in url and 'rank="2"' in page
