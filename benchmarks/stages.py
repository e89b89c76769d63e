"""What stages cost: from Parquet text to packed tokens, and an empty `map` on 1 KB samples.

python -m benchmarks.stages

The files are local and each process tokenizes on one thread. A run's time includes starting its workers.
The first run downloads GPT-2's tokenizer.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
import torch

import shardscope
from shardscope.testing import tar_bytes

DOCUMENTS, SMALL_SAMPLES = 9600, 120_000
FILES_A_WORKER, ROW_GROUP = 4, 1000
LOWEST_SCORE = 0.4  # keeps 60%
TEXTS_A_CALL, LENGTH, BATCH, SMALL_BATCH = 256, 2048, 8, 256
EOS, PAD = 50_256, -1


def write_texts(folder, documents, files):
    """Cuts of real prose, with the web's long tail of lengths. Returns the texts that the filter keeps."""
    generator, prose = np.random.default_rng(0), "\n\n".join(topics.values())
    lengths = generator.lognormal(np.log(1600), 1, documents).clip(100, 100_000).astype(int)
    starts = generator.integers(len(prose) - lengths)
    texts = [prose[start : start + length] for start, length in zip(starts, lengths, strict=True)]
    scores = generator.random(documents)
    table = pa.table({"text": texts, "score": scores})
    folder.mkdir()
    for number, rows in enumerate(np.array_split(np.arange(documents), files)):
        pq.write_table(table.take(rows), folder / f"{number:03}.parquet", row_group_size=ROW_GROUP)
    return [text for text, score in zip(texts, scores, strict=True) if score >= LOWEST_SCORE]


def write_small_samples(folder, samples, files):
    """One shard under many names, since making a tar takes longer than reading it."""
    shard = tar_bytes({"__key__": str(n), "bin": os.urandom(1024)} for n in range(samples // files))
    folder.mkdir()
    for number in range(files):
        (folder / f"{number:03}.tar").write_bytes(shard)


@functools.cache
def tokenizer():
    return tokenizers.Tokenizer.from_pretrained("openai-community/gpt2")


def encode(texts):
    return [encoding.ids for encoding in tokenizer().encode_batch_fast(texts)]


def is_good(row):
    return row["score"] >= LOWEST_SCORE


def tokens_in(loader):
    return sum(np.count_nonzero(batch["input_ids"].numpy() != PAD) for batch in loader)


def tokenizer_alone(texts, workers):
    """The kept texts are in memory already, and the tokens go nowhere."""
    context = multiprocessing.get_context("fork")
    counts = context.RawArray("q", workers)

    def work(worker):
        own = texts[worker::workers]
        for start in range(0, len(own), TEXTS_A_CALL):
            counts[worker] += sum(map(len, encode(own[start : start + TEXTS_A_CALL])))

    processes = [context.Process(target=work, args=(worker,)) for worker in range(workers)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return sum(counts) + len(texts)  # the others count an EOS for each


def ours(folder, workers):
    def tokenize(rows):
        return encode([row["text"] for row in rows])

    dataset = shardscope.StreamingDataset(str(folder)).filter(is_good).map_batches(tokenize, TEXTS_A_CALL)
    return tokens_in(shardscope.DataLoader(dataset.pack(LENGTH, eos=EOS, pad=PAD), BATCH, **forked(workers)))


def datasets_streaming(folder, workers):
    """It packs in the usual way, with a batched map, and is spared our positions, segments and labels."""

    def tokenize(rows):
        return {"input_ids": encode(rows["text"])}

    def pack(rows):
        tokens = np.concatenate([[*ids, EOS] for ids in rows["input_ids"]])
        padded = np.pad(tokens, (0, -len(tokens) % LENGTH), constant_values=PAD)
        return {"input_ids": list(padded.reshape(-1, LENGTH))}

    dataset = datasets.IterableDataset.from_parquet(sorted(map(str, folder.iterdir()))).filter(is_good)
    dataset = dataset.map(tokenize, batched=True, batch_size=TEXTS_A_CALL, remove_columns=["text", "score"])
    return tokens_in(torch.utils.data.DataLoader(dataset.map(pack, batched=True), BATCH, **forked(workers)))


def small_samples(folder, workers, empty_map):
    dataset = shardscope.StreamingDataset(str(folder))
    dataset = dataset.map(lambda sample: sample) if empty_map else dataset
    return sum(len(batch["bin"]) for batch in shardscope.DataLoader(dataset, SMALL_BATCH, **forked(workers)))


def forked(workers):
    return {"num_workers": workers, "multiprocessing_context": "fork"}


def median_speeds(ways, rounds):
    """Each way returns how much it gave. They take turns, and each round begins with another."""
    speeds, counts = [[] for _ in ways], set()
    for first in range(rounds):
        for number in np.roll(range(len(ways)), -first):
            started = time.perf_counter()
            count = ways[number]()
            speeds[number].append(count / (time.perf_counter() - started))
            counts.add(count)
    if len(counts) > 1:
        raise SystemExit(f"The runs must do the same work, but gave these counts: {sorted(counts)}")
    return map(statistics.median, speeds)


def row(job, other, speed, other_speed, target):
    ratio = speed / other_speed
    outcome = "met" if ratio > target else "**missed**"
    return [job, f"{speed:,.0f}", other, f"{other_speed:,.0f}", f"{ratio:.3f}", f"over {target}", outcome]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of the data; 0.05 to try the script (1)")
    parser.add_argument("--rounds", type=int, default=5, help="in which the ways take turns (5)")
    parser.add_argument("--workers", type=int, default=2, help="processes for each way (2)")
    arguments = parser.parse_args()
    scale, rounds, workers = arguments.scale, arguments.rounds, arguments.workers
    if min(rounds, workers) < 1 or scale < 0.01:
        parser.error("--rounds and --workers must be at least 1, and --scale at least 0.01")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizer()  # before the forks, so that no run pays for loading it

    with tempfile.TemporaryDirectory() as scratch:
        texts, small = Path(scratch, "texts"), Path(scratch, "small")
        kept = write_texts(texts, int(DOCUMENTS * scale), FILES_A_WORKER * workers)
        write_small_samples(small, int(SMALL_SAMPLES * scale), FILES_A_WORKER * workers)
        text_ways = [
            lambda: tokenizer_alone(kept, workers),
            lambda: ours(texts, workers),
            lambda: datasets_streaming(texts, workers),
        ]
        alone, staged, peer = median_speeds(text_ways, rounds)
        small_ways = [functools.partial(small_samples, small, workers, mapped) for mapped in (False, True)]
        plain, mapped = median_speeds(small_ways, 2 * rounds)  # the smaller difference needs more runs

    head, job = ["", "ours", "beside", "its speed", "ratio", "target", "outcome"], "filter, tokenize, pack"
    rows = [
        head,
        ["---"] * len(head),
        row(f"{job}: tokens/s", "the tokenizer alone", staged, alone, 0.85),
        row(f"{job}: tokens/s", f"`datasets` {datasets.__version__} streaming", staged, peer, 1),
        row("an empty `map`: 1 KB samples/s", "no stage", mapped, plain, 0.95),
    ]
    print("\n".join(f"| {' | '.join(cells)} |" for cells in rows))


if __name__ == "__main__":
    main()
