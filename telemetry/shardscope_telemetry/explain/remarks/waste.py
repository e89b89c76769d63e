"""Why a job reads or works more than it need."""

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.explain.remarks.case import MUCH, Case, Remark, Remarks, advise, explains, names
from shardscope_telemetry.explain.remarks.reads import READING
from shardscope_telemetry.totals import strictest_filter
from shardscope_telemetry.vitals import readings_of, sized

_WASTEFUL_TIMES = 3
_LEAST_LAPS, _TRIPS_A_LAP = 3, 3
_COLD_PASSES = 2
_MANY_BAD = 0.05


def cache(case: Case) -> Remarks:
    setup, readings = case.setup, case.readings
    is_told = any(each.topic in ("cache", "misses") for each in case.facts.all("circumstance"))
    if readings.get("damaged", 0) >= MUCH:
        fact = "The cache's entries are damaged when they are read back, so they are fetched again."
        yield explains(fact, "cache_dir= on a sound disk that nothing else writes to")
    elif is_told or not setup.cached or case.cause != "bandwidth":
        return
    elif not case.whole.total(metrics.CACHE_LOOKUPS):
        fact = "Nothing goes through the cache, though cache_dir= is set."
        change = "shardscope index, or a server that sends ETag or Last-Modified: a cache needs one of these"
        yield Remark(fact) if setup.chosen_sample_bytes else explains(fact, change)
    elif setup.passes <= _COLD_PASSES and readings.get("hits", 1) < MUCH:
        change = (
            "a cache that is filled before the job with the same shuffle= and shuffle_bytes=, which decide "
            "its entries; or patience: later epochs find what this one fetches"
        )
        yield Remark("The cache is cold and still filling, so the data comes from the store.", change)


def settings(case: Case) -> Remarks:
    """Those that the user has changed, with a way back where the measurements point at one."""
    range_bytes = case.setup.range_bytes
    timeouts = case.basis.total(metrics.RETRIES, reason="timeout") * (case.cause == "retries")
    is_cut_small = range_bytes < min(1.5 * case.readings.get("read", 0), 1 << 20)
    for name, value in case.setup.changed.items():
        fact, default = f"It runs with {name}={value}.", f"the default {name}=, in place of {value}"
        if name == "retry" and "backoff" in value and case.activity == "backoff":
            yield explains(f"Most of that time is the pauses before retries. {fact}", default)
        elif name == "retry" and "timeout" in value and 2 * timeouts > case.basis.total(metrics.RETRIES):
            yield explains(f"Most retries are of requests that ran out of time. {fact}", default)
        elif (
            name == "read_ahead" and is_cut_small and case.activity in ("first_byte", "throttled", "connect")
        ):
            fact = f"Each request asks for only {sized(range_bytes)}, as {value} has it."
            yield explains(fact, "the default range_bytes, for fewer and larger requests")
        elif name == "watchdog":
            change = f"{default}: it replaces just those connections that are slow beside the others"
            yield explains(fact, change, case.readings.get("replaced", 0) >= MUCH)
        else:
            yield Remark(fact)


def laps(case: Case) -> Remarks:
    source = case.part.source
    own, lost = case.basis.of_dataset(source), case.basis.total(metrics.LOST_PARTS, source=source)
    count, latency = own.total(metrics.SOURCE_LAPS), readings_of(own).get("latency", 0.0)
    if case.activity == "first_byte" and count >= _LEAST_LAPS and lost < _TRIPS_A_LAP * latency * count:
        fact = f"{source} is tiny: it has been read {count:,.0f} times, and each lap waits for the store."
        yield explains(fact, f"cache_dir= for {source}, or a local copy of it")


def other_reads(case: Case) -> Remarks:
    fetched = case.basis.total(metrics.READ_BYTES, source="store")
    opened = case.basis.total(metrics.READ_BYTES, source="store", dataset="")
    if case.part.source and opened > MUCH * fetched:
        fact = (
            f"The job also fetched {sized(opened)} with shardscope.open or the like, which is "
            f"{opened / fetched:.0%} of its traffic and shares the link."
        )
        yield explains(fact, "making those other reads slower, or at another time")


def ranks_that_read_alike(case: Case) -> Remarks:
    """That is right where ranks share a batch, as in tensor parallelism, but then no filter is by rank."""
    if 0 < (ranks := case.setup.ranks) < (size := case.facts.world_size):
        yield explains(
            f"The job has {size} ranks but divides the dataset by {ranks}, so they read alike, or one "
            "reads for all.",
            "unless they need the same samples, no world_size= or filter by rank: the dataset divides itself",
            case.cause == "filter",
        )


def shared_shards(case: Case) -> Remarks:
    if (readers := case.setup.readers_a_shard) >= 2 and case.activity in ("body", "decompress", "parse"):
        yield explains(
            f"{readers:,.0f} workers share each shard, and each reads it from its start, since it is "
            "compressed, CSV without an index, or Parquet in one row group.",
            "at least as many shards as the job has workers, or smaller row groups, by shardscope rewrite; "
            "for CSV, an index",
        )


def unused_bytes(case: Case) -> Remarks:
    """Bytes that may still wait in a worker's buffers are not held against it."""
    setup, total = case.setup, case.whole.total
    read, given = total(metrics.READ_BYTES) - case.buffered, total(metrics.BATCH_BYTES)
    chosen = total(metrics.SAMPLES) * setup.chosen_sample_bytes
    if _WASTEFUL_TIMES * setup.split_share < 1:
        yield explains(
            f"{case.facts.loader(case.whole)} reads {1 / setup.split_share:,.0f} times what it gives: a part "
            "that split() chooses by sample goes through all the data.",
            'split(by="microshard"), or that part stored apart, as by dataset.write()',
            case.cause == "bandwidth" or case.activity in ("parse", "decompress", "hash"),
        )
    elif read > _WASTEFUL_TIMES * chosen > 0:
        yield explains(
            f"It has read {read / chosen:,.0f} times the bytes of the samples that it gave: one that a "
            "sampler, a selection or a join asks for out of order comes with its whole row group or "
            "compressed shard.",
            "the data stored in the order in which it is asked for, or as plain tars, whose samples can be "
            "read one by one: shardscope rewrite --format tar",
        )
    elif (case.cause, case.activity) == ("bandwidth", "body") and read > 2 * given > 0:
        fact = f"It reads {read / given:,.0f} times the bytes that reach the trainer, or more."
        if setup.reads_all_columns:
            yield Remark(fact, "columns=[...] with only those that training uses: all are fetched", "names")
        else:
            change = "fewer bytes for each sample, without what training does not use: at half the size"
            yield Remark(fact, change, "names", case.if_costing(0.5, *READING))


def strict_filter(case: Case) -> Remarks:
    name, dropped = strictest_filter(case.view.ledger)
    if name:
        yield names(f"The filter {name} drops {dropped:.0%} of what reaches it.")
    if not case.setup.writes:
        left = case.forecast.waiting(lambda part: float(part.stage not in ("storage", "parse")))
        yield advise(f"run {case.part.name} once with dataset.write(), and train on what it keeps", left)


def late_filter(case: Case) -> Remarks:
    if (share := case.readings.get("filtered", 0)) >= MUCH:
        change = "that filter before decoding and other costly stages, if it is after them"
        yield Remark(f"A filter drops {share:.0%} of the samples.", change, "names")


def bad_samples(case: Case) -> Remarks:
    """Whether or not it costs time, since it is data that is not trained on."""
    if (share := case.readings.get("skipped", 0)) >= _MANY_BAD:
        found = case.facts.first("bad_sample")
        example = f" One error: {found.detail.rstrip('.')}." if found else ""
        yield explains(
            f"{share:.0%} of the samples fail and are skipped.{example}",
            "mending what makes those samples fail: on_error='skip' hides it, and they are not trained on",
            share >= MUCH and case.cause in ("none", "bandwidth", "slow_stage", "cpu"),
        )
