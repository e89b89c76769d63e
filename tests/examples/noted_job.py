"""Runs the example that EXAMPLE names, noting each step. Rank 1 is killed before step KILL_AT."""

import itertools
import json
import os
import runpy
import signal
import sys
from pathlib import Path

import staged_job
import torch

rank, ranks = os.environ["RANK"], os.environ["WORLD_SIZE"]
notes = Path(sys.argv[2]).with_name(f"steps-{ranks}-{rank}.jsonl")
real_step, steps = staged_job.train_step, itertools.count()


def noted_step(model, optimizer, batch):
    if (rank, str(next(steps))) == ("1", os.environ["KILL_AT"]):
        os.kill(os.getpid(), signal.SIGKILL)
    loss = real_step(model, optimizer, batch)
    with notes.open("a") as file:
        print(json.dumps(batch | {"loss": loss}, default=torch.Tensor.tolist), file=file)
    return loss


if __name__ == "__main__":
    staged_job.train_step = noted_step
    runpy.run_module(os.environ["EXAMPLE"], run_name="__main__")
