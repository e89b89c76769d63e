"""What torchrun starts on each node. Its "model" is a count of each token that it has trained on."""

import json
import socket
import sys
import threading
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import shardscope
from benchmarks.two_hosts import corpus

STEP_SECONDS = 0.1
CHECKPOINT_STEPS = 25


def make_loader():
    dataset = shardscope.StreamingDataset(
        corpus.URL,
        shuffle=True,
        shuffle_bytes="1MB",
        block_bytes="4MB",
        read_ahead=shardscope.ReadAhead(budget_bytes=3_000_000),  # or it would outlast the cut
    )
    tokens = dataset.filter(corpus.is_wanted).map(corpus.tokenize).pack(64)
    return shardscope.DataLoader(tokens, batch_size=2, num_workers=2)


def keep_verdict(path):
    """From a thread, since the trainer is blocked when it matters."""
    while True:
        time.sleep(2)
        found = shardscope.diagnose()
        path.with_suffix(".partial").write_text(json.dumps({"cause": found.cause, "text": found.verdict}))
        path.with_suffix(".partial").replace(path)


def save(path, loader, seen):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, (loader.state_dict(), seen))
    if dist.get_rank() == 0:
        states, counts = zip(*parts, strict=True)
        saved = {"loader": shardscope.merge_states(states), "seen": torch.from_numpy(sum(counts))}
        torch.save(saved | {"ranks": len(parts)}, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)


def main(folder):
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    loader, seen, checkpoint = make_loader(), np.zeros(corpus.TOKENS, np.uint8), folder / "checkpoint.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        loader.load_state_dict(saved["loader"])
        if rank == 0:
            seen += saved["seen"].numpy()
    if ranks > 1:
        verdict = folder / f"verdict-{socket.gethostname()}.json"
        threading.Thread(target=keep_verdict, args=[verdict], daemon=True).start()

    for step, batch in enumerate(loader, 1):
        np.add.at(seen, batch["input_ids"][batch["segment_ids"] > 0].numpy(), 1)
        time.sleep(STEP_SECONDS if ranks > 1 else STEP_SECONDS / 5)
        dist.all_reduce(torch.zeros(1))  # as for gradients
        if step % CHECKPOINT_STEPS == 0:
            save(checkpoint, loader, seen)
    save(checkpoint, loader, seen)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
