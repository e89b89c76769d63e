"""What is out of the ordinary about a job and bears on its cause, as the loader met or counted it."""

from collections.abc import Iterator
from typing import NamedTuple

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry import vitals
from shardscope_telemetry.breakdown import breakdown_of
from shardscope_telemetry.catalogue import STORE_CAUSES
from shardscope_telemetry.explain import words
from shardscope_telemetry.explain.blame import Blame
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.findings import KEPT
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.loaders import LoaderSettings

_TOPICS = {
    "storage": STORE_CAUSES,
    "cache": STORE_CAUSES,
    "misses": STORE_CAUSES,
    "loop": (*STORE_CAUSES, "slow_stage", "cpu", "receiving"),
    "connections": ("connecting",),
    "credentials": ("credentials",),
    "code": ("slow_stage", "cpu"),
    "parsing": ("slow_stage", "startup"),
    "cores": ("cpu",),
    "start": ("startup", "credentials"),
}
_LEAST_PASSES, _BRIEF_PASS_BATCHES, _MANY_BATCHES = 3, 2, 50
_WASTEFUL_TIMES, _UNEVEN_TIMES, _TRIPS_A_LAP = 3, 2, 3
_FOR_ALL_OF_A_SHARD = ("body", "decompress", "parse")
_MANY_BAD, _MOSTLY_BAD = 0.05, 0.3


class Circumstance(NamedTuple):
    fact: str
    change: str = ""
    explains: bool = False  # the cause, so that the usual advice for it would mislead


def circumstances(found: Blame, basis: Ledger, ledger: Ledger, facts: Facts) -> list[Circumstance]:
    """`basis` is of the time that the verdict is on, and `ledger` of all the time."""
    cause, readings = found.cause if found.share else "none", vitals.readings_of(basis)
    lost = breakdown_of(basis, in_detail=False)
    # What bears on a close second is told too, but does not stand for the cause.
    close = {
        cause,
        *(each for each, seconds in lost.causes.items() if cause != "none" and seconds > lost.lost / 3),
    }
    met = [each for each in facts.all("circumstance") if close.intersection(_TOPICS[each.topic])]
    if readings.get("hits", 1) > 1 - _MOSTLY_BAD:
        met = [each for each in met if each.topic != "misses"]
    noted = [*_of_bad_samples(cause, readings, facts)]
    noted += [
        Circumstance(each.detail, each.change, each.value > 0 and cause in _TOPICS[each.topic])
        for each in met
    ]
    if cause in STORE_CAUSES and readings.get("damaged", 0) >= _MOSTLY_BAD:
        fact = "The cache's entries are damaged when they are read back, so they are fetched again."
        noted.append(Circumstance(fact, "cache_dir= on a sound disk that nothing else writes to", True))
    if cause == "bandwidth" and found.part and found.part.activity == "first_byte":
        noted += _of_laps(found.part.source, basis)
    if cause == "bandwidth" and found.part and found.part.source:
        noted += _of_other_reads(basis)
    if setup := facts.setup(ledger):
        if cause in STORE_CAUSES:
            noted += _of_settings(found, setup, readings)
        if cause in (*STORE_CAUSES, *_TOPICS["code"], "startup"):
            noted += [*_of_passes(setup, ledger, facts, cause)] or _of_waste(setup, ledger)
        if cause in ("bandwidth", "slow_stage"):
            noted += _of_workers(setup, facts.loader(ledger), facts)
        if (
            setup.readers_a_shard >= _UNEVEN_TIMES
            and found.part
            and found.part.activity in _FOR_ALL_OF_A_SHARD
        ):
            fact = f"{setup.readers_a_shard:,.0f} workers share each shard, and each reads it from its start."
            change = (
                "at least as many shards as the job has workers, by shardscope rewrite; for CSV, an index"
            )
            noted.append(Circumstance(fact, change, True))
        if cause == "slow_stage" and readings.get("filtered", 0) >= _MOSTLY_BAD:
            fact = f"A filter drops {readings['filtered']:.0%} of the samples."
            noted.append(
                Circumstance(fact, "that filter before decoding and other costly stages, if it is after them")
            )
        if cause == "slow_stage" and not (setup.workers or setup.writes):
            noted.append(
                Circumstance("With num_workers=0, this runs in the trainer's process, between its steps.")
            )
        if cause == "bandwidth" and setup.cached and not any(e.topic in ("cache", "misses") for e in met):
            noted += _of_cache(setup, readings)
        if cause in ("filter", "bandwidth") and 0 < setup.ranks < facts.world_size:
            noted.append(_of_sharing(setup, facts.world_size, cause))
    return sorted(noted, key=lambda each: not each.explains)


def _of_cache(setup: LoaderSettings, readings: vitals.Readings) -> Iterator[Circumstance]:
    if "hits" not in readings:
        fact = "Nothing goes through the cache, though cache_dir= is set."
        change = "shardscope index, or a server that sends ETag or Last-Modified: a cache needs one of these"
        yield Circumstance(fact, change, True)
    elif setup.passes < _LEAST_PASSES and readings["hits"] < _MOSTLY_BAD and not readings["damaged"]:
        change = "a cache that is filled before the job, or patience: later epochs find what this one fetches"
        yield Circumstance("The cache is cold and still filling, so the data comes from the store.", change)


def _of_sharing(setup: LoaderSettings, world_size: int, cause: str) -> Circumstance:
    """That is right where ranks share a batch, as in tensor parallelism, but then no filter is by rank."""
    return Circumstance(
        f"The job has {world_size} ranks but divides the dataset by {setup.ranks}, so they read alike.",
        "unless they need the same samples, no world_size= or filter by rank: the dataset divides itself",
        cause == "filter",
    )


def _of_bad_samples(cause: str, readings: vitals.Readings, facts: Facts) -> Iterator[Circumstance]:
    """Whether or not it costs time, since it is data that is not trained on."""
    if (share := readings.get("skipped", 0)) >= _MANY_BAD:
        example = f" One error: {found.detail.rstrip('.')}." if (found := facts.first("bad_sample")) else ""
        change = (
            "mending what makes those samples fail: on_error='skip' hides it, and they are not trained on"
        )
        explains = share >= _MOSTLY_BAD and cause in ("none", "bandwidth", *_TOPICS["code"])
        yield Circumstance(f"{share:.0%} of the samples fail and are skipped.{example}", change, explains)


def _of_settings(found: Blame, setup: LoaderSettings, readings: vitals.Readings) -> Iterator[Circumstance]:
    """Those that the user has changed, with a way back where the measurements point at one."""
    activity = found.part.activity if found.part else ""
    for name, value in setup.changed.items():
        fact, default = f"It runs with {name}={value}.", f"the default {name}=, in place of {value}"
        if name == "retry" and "backoff" in value and activity == "backoff":
            yield Circumstance(f"Most of that time is the pauses before retries. {fact}", default, True)
        elif name == "read_ahead" and "range_bytes" in value and _is_cut_small(setup, readings, activity):
            fact = f"Each request asks for only {vitals.sized(setup.range_bytes)}, as {value} has it."
            yield Circumstance(fact, "the default range_bytes, for fewer and larger requests", True)
        elif name == "watchdog":
            change = f"{default}: it replaces just those connections that are slow beside the others"
            yield Circumstance(fact, change, readings.get("replaced", 0) >= _MOSTLY_BAD)
        else:
            yield Circumstance(fact)


def _is_cut_small(setup: LoaderSettings, readings: vitals.Readings, activity: str) -> bool:
    is_by_request = activity in ("first_byte", "throttled", "connect")
    return is_by_request and setup.range_bytes < min(1.5 * readings.get("read", 0), 1 << 20)


def _of_passes(setup: LoaderSettings, ledger: Ledger, facts: Facts, cause: str) -> Iterator[Circumstance]:
    first = sum(each.value for each in facts.all("first_batch"))
    waited = ledger.total(metrics.TRAINER_WAIT)
    passes = setup.passes - facts.earlier_passes.get(facts.loader(ledger), 0)
    if first <= 0.6 * waited:
        return
    if passes < _LEAST_PASSES:
        if cause in ("bandwidth", "slow_stage") and ledger.total(metrics.BATCHES) >= _MANY_BATCHES:
            yield _of_first_batch(setup, cause == "bandwidth")
        return
    batches = ledger.total(metrics.BATCHES) / passes
    fact = (
        f"{min(first / waited, 1):.0%} of the waiting was for the first batch of a pass. "
        f"There were {passes:,} passes, with a mean of {batches:,.1f} batches."
    )
    if batches <= _BRIEF_PASS_BATCHES:
        yield Circumstance(
            fact, "one iterator for the whole loop: each iter(loader) starts reading anew", True
        )
        return
    change = "one long pass, as over dataset.repeat(), since nothing is read ahead between passes"
    if setup.window_bytes:
        fact += f" Each first fills a shuffle window of up to {vitals.sized(setup.window_bytes)}."
        change += "; or a lower shuffle_bytes="
    yield Circumstance(fact, change * (cause not in ("connecting", "startup")))  # which have better cures


def _of_first_batch(setup: LoaderSettings, is_of_store: bool) -> Circumstance:
    if setup.steps_before:
        return Circumstance(
            f"That was for the first batch of a resume at step {setup.steps_before:,}, which reads again "
            "the open shuffle window, a compressed shard from its start, and the span of pack or flat_map.",
            "for quicker resumes: plain or smaller shards, or a lower shuffle_bytes= or block_bytes=",
            True,
        )
    if not (setup.window_bytes and is_of_store):
        return Circumstance("Most of the waiting was for the first batch.")
    window = vitals.sized(setup.window_bytes)
    return Circumstance(
        f"That was for the first batch, which waits for a shuffle window of up to {window}.",
        "a lower shuffle_bytes=, if a quick start matters more than mixing: this comes once a pass",
        True,
    )


def _of_other_reads(ledger: Ledger) -> Iterator[Circumstance]:
    fetched, opened = (
        ledger.total(metrics.READ_BYTES, source="store", **each) for each in ({}, {"dataset": ""})
    )
    if opened > _MOSTLY_BAD * fetched:
        yield Circumstance(
            f"The job also fetched {vitals.sized(opened)} with shardscope.open or the like, which is "
            f"{opened / fetched:.0%} of its traffic and shares the link.",
            "making those other reads slower, or at another time",
            True,
        )


def _of_laps(source: str, ledger: Ledger) -> Iterator[Circumstance]:
    own = ledger.of_dataset(source)
    laps, latency = own.total(metrics.SOURCE_LAPS), vitals.readings_of(own).get("latency", 0.0)
    if (
        laps >= _LEAST_PASSES
        and ledger.total(metrics.LOST_PARTS, source=source) < _TRIPS_A_LAP * latency * laps
    ):
        yield Circumstance(
            f"{source} is tiny: it has been read {laps:,.0f} times, and each lap waits for the store.",
            f"cache_dir= for {source}, or a local copy of it",
            True,
        )


def _of_waste(setup: LoaderSettings, ledger: Ledger) -> Iterator[Circumstance]:
    """Bytes that may still wait in a worker's buffers are not held against it."""
    used, read = ledger.total(metrics.SAMPLES) * setup.chosen_sample_bytes, ledger.total(metrics.READ_BYTES)
    if used and read - max(setup.workers, 1) * setup.budget_bytes > _WASTEFUL_TIMES * used:
        yield Circumstance(
            f"It has read {read / used:,.0f} times the bytes of the samples that it gave: one that a sampler "
            "or a selection asks for comes with its whole row group or compressed shard.",
            "the data as plain tars, whose samples can be read one by one: shardscope rewrite --format tar",
            True,
        )


def _of_workers(setup: LoaderSettings, loader: str, facts: Facts) -> Iterator[Circumstance]:
    if setup.unused_workers:
        yield Circumstance(
            f"It uses only {setup.workers} of its {setup.workers + setup.unused_workers} workers, since "
            "partitions= leaves this rank no more partitions than that.",
            "partitions= of at least the ranks times their workers, or no partitions=",
            True,
        )
    busy = [each for each in facts.all("busy") if each.dataset == loader][:KEPT]
    least = busy[-1].value if len(busy) >= min(max(setup.workers, 1), KEPT) else 0.0
    if setup.workers > 1 and busy and busy[0].value >= max(_UNEVEN_TIMES * least, 2.0):
        loads = words.listed((words.who(each), each.value) for each in busy)
        at = f", which was last reading {busy[0].url}" if busy[0].url else ""
        yield Circumstance(
            f"The work of the {setup.workers} workers is uneven: {loads}. Batches come from each in turn, so "
            f"the pace is that of {words.who(busy[0])}{at}.",
            "an even load: shuffle=True if some shards cost more than others; or else look at what differs "
            "in that worker",
            True,
        )
