"""Checks device= and the idle figure on real CUDA, and trains ResNet-50 beside the peers.

    python -m benchmarks.gpu [copies] [idle] [resnet] [--workers 2 4 8 12] [--smoke]

`benchmarks/run` installs litdata. `--smoke` runs all of it at a tiny size, on the CPU if there is no GPU, and
then shows only that the script works. Exits with 1 if a check fails or the target is missed.
"""

import argparse
import contextlib
import functools
import importlib.util
import itertools
import os
import sys
import tempfile
import time
import uuid
from pathlib import Path

import torch
from torch import nn

import shardscope
import shardscope.images  # work.py takes the peers' crops from what this imports
from benchmarks.harness import data, peers, work
from benchmarks.harness.model import WORK, Corpus
from shardscope.testing import FaultStore

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
STEP_SECONDS, POINTS, TARGET = 0.05, 0.03, 0.97
synchronize = torch.cuda.synchronize if ON_GPU else lambda: None


def timestamp():
    """Of the moment when the device gets here."""
    if not ON_GPU:
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def seconds_between(earlier, later):
    return earlier.elapsed_time(later) / 1000 if ON_GPU else later - earlier


@functools.cache
def busy_step():
    """About STEP_SECONDS of work for the device, in few enough launches that the host runs far ahead."""
    square = torch.ones((4096 if ON_GPU else 256,) * 2, device=DEVICE)

    def multiply(times):
        for _ in range(times):
            product = square @ square
        return product

    multiply(3)
    began, _, ended = timestamp(), multiply(10), timestamp()
    synchronize()
    return functools.partial(multiply, max(round(10 * STEP_SECONDS / seconds_between(began, ended)), 1))


@contextlib.contextmanager
def numbers(count):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "0.jsonl").write_text("".join(f"{number}\n" for number in range(count)))
        shardscope.index(folder, target_bytes=16)
        yield folder


@contextlib.contextmanager
def never_synchronizing():
    if ON_GPU:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if ON_GPU:
            torch.cuda.set_sync_debug_mode("default")


def filled(side, number):
    return {
        "large": torch.full((side, side), number),
        "nested": [(torch.tensor([number]),)],
        "number": number,
    }


def check_copies(arguments):
    """Each batch is read at the end of a long step, when the host has long since dropped it."""
    print("\n| batches come by | workers | wrong values |\n|---|---|---|")
    side, step = 64 if arguments.smoke else 2048, busy_step()
    for option, workers in itertools.product(({"device": DEVICE}, {"pin_memory": ON_GPU}), (0, 2)):
        wrong, seen = torch.zeros((), dtype=torch.int64, device=DEVICE), []
        with numbers(arguments.steps) as folder, never_synchronizing():
            dataset = shardscope.StreamingDataset(folder, transform=functools.partial(filled, side))
            for batch in shardscope.DataLoader(dataset, None, num_workers=workers, **option):
                tensors = [batch["large"], batch["nested"][0][0]]
                if option.get("pin_memory"):
                    assert all(each.is_pinned() for each in tensors)
                    tensors = [each.to(DEVICE, non_blocking=True) for each in tensors]
                step()
                for each in tensors:
                    wrong += (each != batch["number"]).sum()
                seen.append(batch["number"])
        print(f"| {next(iter(option))}= | {workers} | {int(wrong)} |")
        yield not wrong and sorted(seen) == list(range(arguments.steps))


def late(seconds, number):
    time.sleep(seconds)
    return torch.full((256, 256), number)


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
        time.sleep(0.3)  # so that batches arrive during the capture
    return graph.replay


def check_idle(arguments):
    """The truth is from the benchmark's own events around each step."""
    print("\n| step | loader | a batch every | idle | reported |\n|---|---|---|---|---|")
    kinds = ["synchronizes", "runs ahead", *["CUDA graph", "torch.compile"] * ON_GPU]
    for kind, watched, pace in itertools.product(kinds, (False, True), (1.1, 2)):
        name, step, spans, since = uuid.uuid4().hex, busy_step(), [], None
        with numbers(arguments.steps) as folder:
            transform = functools.partial(late, pace * STEP_SECONDS)
            if watched:
                rows = shardscope.StreamingDataset(folder, name=f"{name}-rows", transform=transform)
                loader = shardscope.watch(torch.utils.data.DataLoader(rows, None, num_workers=1), name)
            else:
                rows = shardscope.StreamingDataset(folder, name=name, transform=transform)
                loader = shardscope.DataLoader(rows, None, num_workers=1, device=DEVICE)
            if kind == "torch.compile":
                step = torch.compile(step, mode="reduce-overhead")
            for number, _ in enumerate(loader):
                if kind == "CUDA graph" and number == 1:
                    step = captured(step)
                began, _, ended = timestamp(), step(), timestamp()
                spans.append((began, ended))
                if kind == "synchronizes" or number <= 4:
                    synchronize()
                if number == 4:  # past the start, the capture and the compiling
                    since, spans = shardscope.diagnose(name), []
                elif number == arguments.steps - 1:  # before the workers are stopped
                    found = shardscope.diagnose(name, since=since)
        synchronize()
        busy = sum(seconds_between(*span) for span in spans[:-1])
        truth = 1 - busy / seconds_between(spans[0][0], spans[-1][0])
        which = "watch()" if watched else "DataLoader"
        print(f"| {kind} | {which} | {pace} steps | {truth:.1%} | {found.waiting_share:.1%} |")
        yield abs(found.waiting_share - truth) <= POINTS


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.shortcut = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)
        narrow = convolution(inputs, width, 1), nn.ReLU(True), convolution(width, width, 3, stride)
        self.branch = nn.Sequential(*narrow, nn.ReLU(True), convolution(width, 4 * width, 1))

    def forward(self, inputs):
        return (self.branch(inputs) + self.shortcut(inputs)).relu_()


def resnet50():
    layers, inputs = [convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, 2 if block == 0 and width > 64 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


class Training:
    def __init__(self):
        self.model = resnet50().to(DEVICE, memory_format=torch.channels_last)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.001, momentum=0.9)
        self.mean, self.deviation = (255 * each.to(DEVICE) for each in (work.MEAN, work.DEVIATION))

    def step(self, ids, pixels):
        ids, pixels = (each.to(DEVICE, non_blocking=True) for each in (ids, pixels))
        if pixels.dtype == torch.uint8:
            pixels = (pixels.permute(0, 3, 1, 2) - self.mean) / self.deviation
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
            scores = self.model(pixels.contiguous(memory_format=torch.channels_last))
            loss = nn.functional.cross_entropy(scores, ids % 1000)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def images_a_second(self, batches, unmeasured, steps):
        batches = iter(batches)
        for count in (unmeasured, steps):
            synchronize()
            began, images = time.perf_counter(), 0
            for ids, pixels in itertools.islice(batches, count):
                self.step(ids, pixels)
                images += len(ids)
        synchronize()
        return images / (time.perf_counter() - began)


def ours(store, corpus, scratch, **options):
    url = f"s3://bucket/{data.prefix(corpus, 'indexed')}"
    dataset = shardscope.StreamingDataset(
        url, shuffle=True, transform=lambda sample: work.augment(sample["bin"])
    )
    return shardscope.DataLoader(dataset, device=DEVICE, **options)


def litdata(store, corpus, scratch, **options):
    import litdata

    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # the store has no TLS
    dataset = litdata.StreamingDataset(
        f"s3://bucket/{data.prefix(corpus, 'litdata').rstrip('/')}",
        cache_dir=scratch,
        shuffle=True,
        transform=lambda sample: work.augment_with_tensors(sample["bin"]),
    )
    return litdata.StreamingDataLoader(dataset, pin_memory=ON_GPU, **options)


def webdataset(store, corpus, scratch, **options):
    import webdataset

    folder = f"{store.env()['AWS_ENDPOINT_URL']}/bucket/{data.prefix(corpus, 'tar')}"
    urls = [f"{folder}{shard:04}.tar" for shard in range(corpus.shards)]
    dataset = webdataset.WebDataset(urls, shardshuffle=corpus.shards).shuffle(1000)
    decoded = dataset.map(lambda sample: work.augment_with_pillow(sample["bin"]))
    return torch.utils.data.DataLoader(decoded, pin_memory=ON_GPU, **options)


def train_resnet(arguments):
    """Each loader decodes as its own documentation does, and is measured once its prefetch is used up."""
    peers.make_importable()
    loaders = {
        "shardscope": (ours, "indexed"),
        "webdataset": (webdataset, "tar"),
        "litdata": (litdata, "litdata"),
    }
    if not importlib.util.find_spec("litdata"):
        print("\nlitdata is left out, since it is not installed. benchmarks/run installs it.")
        del loaders["litdata"]
    batch, steps = (2, 2) if arguments.smoke else (256, arguments.steps)
    unmeasured = 1 if arguments.smoke else 10 + 2 * max(arguments.workers)
    shards = 2 * max(arguments.workers)
    corpus = Corpus("resnet", 110_000, shards, batch * ((unmeasured + steps) // shards + 2), jpeg=True)
    root = WORK / "gpu"
    for _, layout in loaders.values():
        data.prepare(root, corpus, layout)
    torch.backends.cudnn.benchmark = True
    training, shape = Training(), (batch, work.CROP, work.CROP, 3)
    resident = torch.arange(batch, device=DEVICE), torch.randint(256, shape, dtype=torch.uint8, device=DEVICE)
    ceiling = training.images_a_second(itertools.repeat(resident), unmeasured, steps)
    print("\n| loader | workers | images a second | of the ceiling |\n|---|---|---|---|")
    print(f"| already on the device | | {ceiling:,.0f} | 100% |")
    enough = dict.fromkeys(loaders, float("inf"))
    with FaultStore(root=root) as store:
        os.environ.update(store.env())
        for (name, (build, _)), workers in itertools.product(loaders.items(), sorted(arguments.workers)):
            if workers < enough[name]:
                with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                    loader = build(store, corpus, scratch, batch_size=batch, num_workers=workers)
                    rate = training.images_a_second(loader, unmeasured, steps)
                print(f"| {name} | {workers} | {rate:,.0f} | {rate / ceiling:.0%} |")
                enough[name] = workers if rate >= TARGET * ceiling else enough[name]
    print(f"\nWorkers for {TARGET:.0%}: {', '.join(f'{name} {count}' for name, count in enough.items())}.")
    yield enough.pop("shardscope") < min(enough.values())


PARTS = {"copies": check_copies, "idle": check_idle, "resnet": train_resnet}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="|".join(PARTS))
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 4, 6, 8, 12])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--smoke", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part named {', '.join(unknown)}")
    if arguments.smoke:
        arguments.workers, arguments.steps = [1], 10
    elif not ON_GPU:
        parser.error("torch sees no CUDA device. --smoke tries the script without one.")
    print(f"{torch.cuda.get_device_name() if ON_GPU else 'No GPU'}, torch {torch.__version__}")
    failed = [part for part in arguments.parts if not all([*PARTS[part](arguments)])]
    if arguments.smoke:
        print("\nAt this size the figures mean nothing.")
        return int("copies" in failed)
    print(f"\nFailed: {', '.join(failed)}." if failed else "\nAll hold.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
