import contextlib
import gc

import pytest

from shardscope.stream import client
from shardscope_telemetry.catalogue import CREDENTIALS_REFRESH
from shardscope_telemetry.emit.runtime import runtime
from shardscope_telemetry.outputs.base import Output
from tests.conftest import apply
from tests.support import wait_until


def drop_refreshers():
    """Those of earlier tests would go on refreshing, and reporting it."""
    client._shared.clear()
    gc.collect()


@pytest.fixture(scope="module", autouse=True)
def _no_refresher_outlives_its_tests():
    yield
    drop_refreshers()


@pytest.fixture
def serve(monkeypatch):
    """Starts a mock and points the environment at it."""
    with contextlib.ExitStack() as running:

        def start(kind):
            service = running.enter_context(kind())
            apply(monkeypatch, service.env())
            return service

        yield start


class Seen(Output):
    """What the rank's outputs are given from now on."""

    def __init__(self, rank):
        self._rank = rank
        self.spans, self.notes = [], []

    def receive(self, report):
        self.spans += report["spans"]
        self.notes += report["notes"]

    def attempts(self, at_least=0):
        def found():
            return [span["attributes"] for span in self.spans if span["name"] == CREDENTIALS_REFRESH.name]

        wait_until(lambda: len(found()) >= at_least)
        return found()

    def value(self, metric, **labels):
        """A counter or gauge of the rank; None for a gauge that has no series."""
        snapshot = self._rank.snapshot(ask_workers=True)
        rows = [row[-1] for _, row in snapshot.ledger.select(metric, **labels)]
        return sum(rows) if rows or metric.kind == "counter" else None


@pytest.fixture
def seen():
    drop_refreshers()
    rank = runtime.get().as_rank()
    rank.snapshot()
    rank._deliver()
    rank.outputs["seen"] = output = Seen(rank)
    yield output
    del rank.outputs["seen"]
