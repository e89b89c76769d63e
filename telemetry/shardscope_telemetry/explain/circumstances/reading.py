"""Why there is more to read than there need be, or why it comes slowly."""

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.explain.circumstances.case import MUCH, Case, Circumstance, Found
from shardscope_telemetry.vitals import readings_of, sized

_WASTEFUL_TIMES = 3
_LEAST_LAPS, _TRIPS_A_LAP = 3, 3
_COLD_PASSES = 2


def cache(case: Case) -> Found:
    setup, readings = case.setup, case.readings
    is_told = any(each.topic in ("cache", "misses") for each in case.facts.all("circumstance"))
    if readings.get("damaged", 0) >= MUCH:
        fact = "The cache's entries are damaged when they are read back, so they are fetched again."
        yield Circumstance(fact, "cache_dir= on a sound disk that nothing else writes to", True)
    elif is_told or not setup.cached or case.cause != "bandwidth":
        return
    elif not case.whole.total(metrics.CACHE_LOOKUPS):
        fact = "Nothing goes through the cache, though cache_dir= is set."
        change = "shardscope index, or a server that sends ETag or Last-Modified: a cache needs one of these"
        yield Circumstance(fact) if setup.chosen_sample_bytes else Circumstance(fact, change, True)
    elif setup.passes <= _COLD_PASSES and readings.get("hits", 1) < MUCH:
        change = (
            "a cache that is filled before the job with the same shuffle= and shuffle_bytes=, which decide "
            "its entries; or patience: later epochs find what this one fetches"
        )
        yield Circumstance("The cache is cold and still filling, so the data comes from the store.", change)


def settings(case: Case) -> Found:
    """Those that the user has changed, with a way back where the measurements point at one."""
    range_bytes = case.setup.range_bytes
    is_cut_small = range_bytes < min(1.5 * case.readings.get("read", 0), 1 << 20)
    for name, value in case.setup.changed.items():
        fact, default = f"It runs with {name}={value}.", f"the default {name}=, in place of {value}"
        if name == "retry" and "backoff" in value and case.activity == "backoff":
            yield Circumstance(f"Most of that time is the pauses before retries. {fact}", default, True)
        elif (
            name == "read_ahead" and is_cut_small and case.activity in ("first_byte", "throttled", "connect")
        ):
            fact = f"Each request asks for only {sized(range_bytes)}, as {value} has it."
            yield Circumstance(fact, "the default range_bytes, for fewer and larger requests", True)
        elif name == "watchdog":
            change = f"{default}: it replaces just those connections that are slow beside the others"
            yield Circumstance(fact, change, case.readings.get("replaced", 0) >= MUCH)
        else:
            yield Circumstance(fact)


def laps(case: Case) -> Found:
    own, lost = case.basis.of_dataset(case.source), case.basis.total(metrics.LOST_PARTS, source=case.source)
    count, latency = own.total(metrics.SOURCE_LAPS), readings_of(own).get("latency", 0.0)
    if case.activity == "first_byte" and count >= _LEAST_LAPS and lost < _TRIPS_A_LAP * latency * count:
        fact = (
            f"{case.source} is tiny: it has been read {count:,.0f} times, and each lap waits for the store."
        )
        yield Circumstance(fact, f"cache_dir= for {case.source}, or a local copy of it", True)


def other_reads(case: Case) -> Found:
    fetched = case.basis.total(metrics.READ_BYTES, source="store")
    opened = case.basis.total(metrics.READ_BYTES, source="store", dataset="")
    if case.source and opened > MUCH * fetched:
        fact = (
            f"The job also fetched {sized(opened)} with shardscope.open or the like, which is "
            f"{opened / fetched:.0%} of its traffic and shares the link."
        )
        yield Circumstance(fact, "making those other reads slower, or at another time", True)


def ranks_that_read_alike(case: Case) -> Found:
    """That is right where ranks share a batch, as in tensor parallelism, but then no filter is by rank."""
    if 0 < (ranks := case.setup.ranks) < (size := case.facts.world_size):
        yield Circumstance(
            f"The job has {size} ranks but divides the dataset by {ranks}, so they read alike.",
            "unless they need the same samples, no world_size= or filter by rank: the dataset divides itself",
            case.cause == "filter",
        )


def shared_shards(case: Case) -> Found:
    if (readers := case.setup.readers_a_shard) >= 2 and case.activity in ("body", "decompress", "parse"):
        yield Circumstance(
            f"{readers:,.0f} workers share each shard, and each reads it from its start.",
            "at least as many shards as the job has workers, by shardscope rewrite; for CSV, an index",
            True,
        )


def waste(case: Case) -> Found:
    """Bytes that may still wait in a worker's buffers are not held against it."""
    setup, read = case.setup, case.whole.total(metrics.READ_BYTES)
    if _WASTEFUL_TIMES * setup.split_share < 1:
        yield Circumstance(
            f"{case.facts.loader(case.whole)} reads {1 / setup.split_share:,.0f} times what it gives: a part "
            "that split() chooses by sample goes through all the data.",
            'split(by="microshard"), or that part stored apart, as by dataset.write()',
            case.cause == "bandwidth" or case.activity in ("parse", "decompress", "hash"),
        )
    used = case.whole.total(metrics.SAMPLES) * setup.chosen_sample_bytes
    if used and read - max(setup.workers, 1) * setup.budget_bytes > _WASTEFUL_TIMES * used:
        yield Circumstance(
            f"It has read {read / used:,.0f} times the bytes of the samples that it gave: one that a "
            "sampler, a selection or a join asks for out of order comes with its whole row group or "
            "compressed shard.",
            "the data stored in the order in which it is asked for, or as plain tars, whose samples can be "
            "read one by one: shardscope rewrite --format tar",
            True,
        )
