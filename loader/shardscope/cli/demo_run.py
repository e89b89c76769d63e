"""What the demo does: make shards, injure the store, train, and compare the two sides' counts."""

import dataclasses
import os
import random
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardscope.cli.demo_view import Progress
from shardscope.cli.report import read_run
from shardscope.observing import observe
from shardscope.stream.settings import MIB, ReadAhead, Watchdog
from shardscope.testing import Faults, FaultStore, tar_bytes
from shardscope_telemetry import catalogue
from shardscope_telemetry.collect.rank import Rank
from shardscope_telemetry.emit.runtime import runtime
from shardscope_telemetry.explain.diagnosis import Diagnosis, diagnose
from shardscope_telemetry.findings import Ending
from shardscope_telemetry.report.account import account_of
from shardscope_telemetry.report.page import page

PREFIX = "s3://bucket/train/"
SHARDS, SAMPLES_A_SHARD = 32, 160
# Slow enough that an epoch can be watched on any machine.
STORE = Faults(latency=0.03, rate=1.5e6, slow_rate=20e3, key_lifetime=6)
FAULTS_AN_EPOCH = ("reset", "reset", "truncate", "throttle", "throttle", "stall", "slow")
FAILED_CALLS_IN_OUTAGE = 4


@dataclass(frozen=True)
class Outcome:
    faults: dict[str, tuple[int, int]]  # what the store did, and what telemetry saw
    epochs: int
    samples_an_epoch: int
    missing: int
    repeated: int
    first_loss: float
    last_loss: float
    diagnosis: Diagnosis
    report: Path

    @property
    def each_sample_once(self) -> bool:
        return not self.missing and not self.repeated

    def as_dict(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if isinstance(value, int | float)}
        faults = {name: {"injected": did, "seen": seen} for name, (did, seen) in self.faults.items()}
        return {
            **plain,
            "faults": faults,
            "bottleneck": self.diagnosis.bottleneck,
            "cause": self.diagnosis.cause,
            "advice": self.diagnosis.advice,
            "report": str(self.report),
        }


class _Saboteur:
    """Faults go to named shards rather than by chance, so that even a short run meets every kind."""

    def __init__(self, store: FaultStore, seed: int) -> None:
        self._store = store
        self._random = random.Random(seed)
        self._outage_is_over = False

    def before_epoch(self) -> None:
        victims = self._random.sample(self._store.urls(PREFIX), len(FAULTS_AN_EPOCH))
        for url, fault in zip(victims, FAULTS_AN_EPOCH, strict=True):
            self._store.script(url, fault, after=self._random.randrange(50_000, 250_000))

    def tend_issuer(self) -> None:
        """Down from the first batch on, until a few refreshes have failed."""
        if not self._outage_is_over:
            self._outage_is_over = self._store.counts().issuer_failures >= FAILED_CALLS_IN_OUTAGE
            wanted = STORE if self._outage_is_over else dataclasses.replace(STORE, issuer="down")
            if wanted != self._store.faults:
                self._store.set_faults(wanted)


def run(output: Path, epochs: int, workers: int, seed: int, prometheus_port: int | None) -> Outcome:
    # The store is on loopback and has its own keys, whatever this shell is set up for.
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1," + os.environ.get("NO_PROXY", "localhost")
    os.environ.pop("AWS_PROFILE", None)
    name = os.environ.get("SHARDSCOPE_RUN") or time.strftime("demo-%Y%m%d-%H%M%S")
    metrics_url = observe(prometheus_port, record=output, run=name)
    rank = runtime.get().as_rank()
    assert rank is not None

    with Progress(epochs, SHARDS * SAMPLES_A_SHARD) as progress, FaultStore(STORE, seed=seed) as store:
        progress.say(f"Making {SHARDS} shards in a local S3 store whose keys last {STORE.key_lifetime} s.")
        if metrics_url:
            progress.say(f"In another terminal: shardscope top {metrics_url}")
        from shardscope.pytorch import demo_training

        expected = Counter[str]()
        for shard in range(SHARDS):
            keys = [f"{shard:03}-{number:04}" for number in range(SAMPLES_A_SHARD)]
            store.put(f"{PREFIX}{shard:03}.tar", tar_bytes(demo_training.make_samples(keys, shard + 1)))
            expected.update(keys)

        progress.say("Training through resets, short bodies, 503s, stalls, slow lines and an issuer outage.")
        saboteur, losses, seen = _Saboteur(store, seed), [], [Counter[str]() for _ in range(epochs)]
        options = {
            "endpoint_url": store.endpoint,
            "region": "us-east-1",
            "credentials": store.issuer,
            "watchdog": Watchdog(),
            # The shards are small, so the default read-ahead would fetch a whole epoch at once.
            "read_ahead": ReadAhead(budget_bytes=14 * MIB, range_bytes=MIB),
            "shuffle_bytes": 8 * MIB,
        }
        for step in demo_training.train(PREFIX, epochs, workers, seed, saboteur.before_epoch, **options):
            seen[step.epoch].update(step.keys)
            losses.append(step.loss)
            progress.advance(step, saboteur.tend_issuer)

        progress.stop()
        faults, diagnosis = _compare(store, rank), diagnose()
        rank.close(Ending("finished", time.time()))

    report = output / "report.html"
    report.write_text(page(account_of(read_run(output, name)[0])), encoding="utf-8")
    return Outcome(
        faults=faults,
        epochs=epochs,
        samples_an_epoch=len(expected),
        missing=sum((expected - each).total() for each in seen),
        repeated=sum((each - expected).total() for each in seen),
        first_loss=losses[0],
        last_loss=sum(losses[-10:]) / 10,
        diagnosis=diagnosis,
        report=report,
    )


def _compare(store: FaultStore, rank: Rank) -> dict[str, tuple[int, int]]:
    # This process still refreshes its keys, so look again if it did so in between.
    did, before = store.counts(), None
    while did != before:
        time.sleep(0.1)
        ledger = rank.snapshot(ask_workers=True).ledger
        did, before = store.counts(), did
    retries, reconnects, refreshes = catalogue.RETRIES, catalogue.RECONNECTS, catalogue.CREDENTIAL_REFRESHES
    pairs = {
        "connection resets": (did.resets, ledger.total(retries, reason="reset")),
        "short bodies": (did.truncations, ledger.total(retries, reason="truncated")),
        "503 Slow Down": (did.throttles, ledger.total(retries, reason="throttled")),
        "stalled connections": (did.stalls, ledger.total(reconnects, reason="stalled")),
        "crawling connections": (did.slowdowns, ledger.total(reconnects, reason="slow")),
        "failed calls to the issuer": (did.issuer_failures, ledger.total(refreshes, outcome="unavailable")),
        "short-lived keys issued": (did.keys_issued, ledger.total(refreshes, outcome="ok")),
        "requests with expired keys": (did.rejected, ledger.total(retries, reason="auth")),
    }
    return {name: (injected, int(seen)) for name, (injected, seen) in pairs.items()}
