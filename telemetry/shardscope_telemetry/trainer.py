"""Times the training loop from outside: waiting for a batch, and working on one."""

import threading
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import TypeVar

from shardscope_telemetry import events
from shardscope_telemetry.catalogue import BATCHES, EPOCH, TRAINER_STEP, TRAINER_WAIT, TRAINER_WAITING

T = TypeVar("T")

# `pass_` is the pass that last timed a batch on this thread, by which one around it knows not to count twice.
_latest = threading.local()


def timed_pass(
    batches: Iterable[T], dataset: str, epoch: int, is_complete: Callable[[], bool] = lambda: False
) -> Iterator[T]:
    """One pass over `batches`. Starting the iterator, and so the workers, counts as waiting.

    `is_complete` tells a trainer that stops asking after the last batch from one that leaves early.
    """
    events.announce(dataset)
    span = events.Span(EPOCH, events.application_span(), dataset=dataset, epoch=epoch)
    events.set_epoch(dataset, span.context)
    asked: float | None = perf_counter()

    def current_wait() -> float:
        since = asked
        return 0.0 if since is None else perf_counter() - since

    events.set_gauge(TRAINER_WAITING, current_wait, span, dataset=dataset)
    waits, steps, taken = (
        events.tally(each, dataset=dataset) for each in (TRAINER_WAIT, TRAINER_STEP, BATCHES)
    )
    count, outcome, error, wraps_another = 0, "cancelled", None, False
    try:
        _latest.pass_ = None
        for batch in batches:
            wraps_another = wraps_another or getattr(_latest, "pass_", None) is not None
            if not wraps_another:
                waits.add(current_wait())
                taken.add()
            count += 1
            _latest.pass_ = span
            asked, received = None, perf_counter()
            yield batch
            asked, _latest.pass_ = perf_counter(), None
            if not wraps_another:
                steps.add(asked - received)
        outcome = "ok"
    except GeneratorExit:
        outcome = "ok" if is_complete() else outcome
        raise
    except Exception as failure:
        outcome, error = "failed", type(failure).__name__
        raise
    finally:
        events.set_gauge(TRAINER_WAITING, 0.0, dataset=dataset)
        events.set_gauge(TRAINER_WAITING, None, span, dataset=dataset)
        events.end_epoch(dataset, span.context)
        span.end(error, batches=count, outcome=outcome)
