"""What telemetry costs a running job: `python -m benchmarks.telemetry`.

Whole runs differ by far more than the 2% that is looked for. So jobs stay alive and take turns at one epoch
each, with new workers every time, and those whose turn it is not are stopped. Then new jobs take their place.
"""

import argparse
import contextlib
import gc
import math
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
import urllib.request

import shardscope
from benchmarks.harness import data, listeners, loaders, work
from benchmarks.harness.model import BATCH_SIZE, WORK, WORKERS
from benchmarks.harness.runner import isolate_environment
from benchmarks.harness.scenarios import FULL, LARGE, QUICK, SMALL
from shardscope.testing import FaultStore

TURNS = 8  # of each job, after one that is not counted
MOST_COST = {"large": 0.02, "small": 0.03}
BROKEN = ("down", "hanging", "500")


def _train(pipe, url, env, record):
    """Telemetry is off unless there is a folder for the record."""
    os.environ.update(env, SHARDSCOPE_TELEMETRY=str(int(bool(record))), SHARDSCOPE_LOG_LEVEL="error")
    began = time.perf_counter()
    metrics_url = shardscope.observe(0, record=record)
    pipe.send((metrics_url, time.perf_counter() - began))
    dataset = shardscope.StreamingDataset(url, transform=lambda sample: work.measure(sample["bin"]))
    loader = shardscope.DataLoader(dataset, BATCH_SIZE, num_workers=WORKERS, collate_fn=work.columns)
    while pipe.recv():
        began = time.perf_counter()
        samples = sum(len(batch[0]) for batch in loader)
        pipe.send((samples, time.perf_counter() - began))


class Job(contextlib.ExitStack):
    """`collector` is how the OTLP collector behaves; None is a job with telemetry off."""

    def __init__(self, corpus, store, collector):
        super().__init__()
        self._corpus, env, record, self.posts = corpus, store.env(), None, []
        if collector:
            env["OTEL_EXPORTER_OTLP_ENDPOINT"], self.posts = self.enter_context(
                listeners.collector(collector)
            )
            record = self.enter_context(tempfile.TemporaryDirectory())
        fork = multiprocessing.get_context("fork")
        self._pipe, theirs = fork.Pipe()
        url = f"s3://bucket/{data.prefix(corpus, 'tar')}"
        self._process = fork.Process(target=_train, args=(theirs, url, env, record))
        self._process.start()
        theirs.close()
        self.callback(self._process.join)
        self.callback(self._process.kill)
        self._metrics_url, self.start_seconds = self._pipe.recv()
        self.epoch()

    def epoch(self):
        """Its seconds. The job is scraped as it begins, and every second after."""
        os.kill(self._process.pid, signal.SIGCONT)
        self._pipe.send(True)
        while True:
            self.scrape()
            if self._pipe.poll(1):
                break
        samples, seconds = self._pipe.recv()
        os.kill(self._process.pid, signal.SIGSTOP)
        if samples != self._corpus.samples:
            raise SystemExit(f"An epoch had {samples:,} of {self._corpus.samples:,} samples.")
        return seconds

    def scrape(self):
        """Its seconds."""
        os.kill(self._process.pid, signal.SIGCONT)
        began = time.perf_counter()
        if self._metrics_url:
            with urllib.request.urlopen(self._metrics_url) as reply:
                reply.read()
        return time.perf_counter() - began

    def finish(self):
        """The seconds that the process takes to end."""
        began = time.perf_counter()
        os.kill(self._process.pid, signal.SIGCONT)
        self._pipe.send(False)
        self._process.join()
        return time.perf_counter() - began


def take_turns(corpus, store, collectors):
    """For a job with each collector, the seconds of its start, of all its epochs, and of its exit."""
    with contextlib.ExitStack() as stack:
        jobs = {each: stack.enter_context(Job(corpus, store, each)) for each in collectors}
        seconds = dict.fromkeys(jobs, 0.0)
        for turn in range(TURNS):
            for each in collectors[:: -1 if turn % 2 else 1]:
                seconds[each] += jobs[each].epoch()
        if not jobs["working"].posts:
            raise SystemExit("Nothing reached the collector.")
        return {each: (job.start_seconds, seconds[each], job.finish()) for each, job in jobs.items()}


def slowdown(rounds, slower, faster):
    """The mean loss of throughput, and two standard errors of it."""
    costs = [1 - each[faster][1] / each[slower][1] for each in rounds]
    return statistics.mean(costs), 2 * statistics.stdev(costs) / math.sqrt(len(costs))


def outcome(cost, margin, most):
    return "met" if cost + margin <= most else "missed" if cost - margin > most else "too noisy to tell"


@contextlib.contextmanager
def store_for(entrant, corpora, root):
    data.prepare(root, corpora[entrant.corpus], "tar")
    with FaultStore(entrant.faults, root=root) as store:
        yield corpora[entrant.corpus], store


def cost_of_outputs(corpus, store, count):
    orders = (["working", None], [None, "working"])
    rounds = [take_turns(corpus, store, orders[number % 2]) for number in range(count)]
    (cost, margin), most = slowdown(rounds, "working", None), MOST_COST[corpus.name]
    start = statistics.median(each["working"][0] for each in rounds)
    print(
        f"{corpus.sample_bytes // 1000} KB samples, {count * TURNS} pairs of epochs: "
        f"{cost:.1%} ± {margin:.1%} slower; within {most:.0%}: {outcome(cost, margin, most)}. "
        f"Starting the outputs takes {start:.3f} s.",
        flush=True,
    )


def cost_of_broken_collectors(corpus, store, count):
    kinds = ["working", *BROKEN]
    rounds = [take_turns(corpus, store, kinds[at % 4 :] + kinds[: at % 4]) for at in range(count)]
    for kind in BROKEN:
        cost, margin = slowdown(rounds, kind, "working")
        later = max(each[kind][2] - each["working"][2] for each in rounds)
        print(f"Collector {kind}: {cost:.1%} ± {margin:.1%} slower, and exit at most {later:.2f} s later.")


def scrape_times(corpus, store):
    with Job(corpus, store, "working") as young, Job(corpus, store, "working") as old:
        for job, epochs in ((young, 5), (old, 200)):
            for _ in range(epochs - 1):
                job.epoch()
        pairs = [(young.scrape(), old.scrape()) for _ in range(100)]
    early, late = (statistics.median(times) * 1000 for times in zip(*pairs, strict=True))
    print(f"A scrape takes {early:.1f} ms after 5 epochs, and {late:.1f} ms after 200.")


def main():
    parts = ("large", "small", "collectors", "scrapes")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, choices=range(2, 1000), default=16, metavar="N", help="(16)")
    arguments = parser.parse_args()
    isolate_environment()
    loaders.import_what_all_need()
    loaders.LOADERS["shardscope"]()
    gc.collect()
    for entrant in (LARGE, SMALL):
        if entrant.corpus in arguments.parts:
            with store_for(entrant, FULL, WORK / "full/store") as (corpus, store):
                cost_of_outputs(corpus, store, arguments.rounds)
    if "collectors" in arguments.parts:
        with store_for(LARGE, FULL, WORK / "full/store") as (corpus, store):
            cost_of_broken_collectors(corpus, store, max(arguments.rounds // 4, 2))
    if "scrapes" in arguments.parts:
        with store_for(SMALL, QUICK, WORK / "quick/store") as (corpus, store):
            scrape_times(corpus, store)


if __name__ == "__main__":
    main()
