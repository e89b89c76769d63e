"""Code that takes its time: which line, whether it runs or is held up, and what would make it cheaper."""

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.breakdown import Part, breakdown_of
from shardscope_telemetry.explain.remarks import batches, workers
from shardscope_telemetry.explain.remarks.case import Case, Remark, Remarks, advise, names
from shardscope_telemetry.findings import Finding
from shardscope_telemetry.ledger import by_label
from shardscope_telemetry.lines import by_line, shares

_LEAST_SECONDS, _LEAST_SEEN_SECONDS = 0.5, 0.25
_DECODING = "decoding the field "
_CHEAPER = {
    "parse": "data that is cheaper to parse: few fields, large row groups, and arrays as bytes, not text",
    "decompress": "shards that are not compressed",
    "hash": "less data to check: smaller samples",
    "transform": "a cheaper transform, or one that runs on the GPU",
    "jpeg_decode": "smaller stored images",
    "gc": "fewer lasting Python objects in the workers, as by arrays in place of lists, and no gc.collect()",
    "collate": "a cheaper collate_fn",
    "handover": batches.FEW_ARRAYS,
    "encode": "values that are bytes already, or a format that is quicker to encode",
    "upload": "a faster link or disk for the folder that is written",
    "computing": "cheaper code in the dataset or its collate_fn",
}


def slow_code(case: Case) -> Remarks:
    """Workers lack cores only because their code needs them, so that cause has the same cures."""
    if case.found.is_paused:
        yield advise("finding what pauses them, such as cpulimit, a scheduler or a profiler")
        return
    parts = (each for each in breakdown_of(case.basis).parts if each.cause == "slow_stage")
    part = case.part if case.cause == "slow_stage" else next(parts, None)
    # A look comes when the GIL is let go, so stages such as collation are seen too often.
    lines = case.facts.hot_lines(case.found.stage if case.cause == "slow_stage" else None)
    if case.cause == "cpu":
        yield from workers.queueing(case)
    elif unusual := [*_held_up(case, lines)] or [*batches.bulk(case)]:
        yield from [*unusual, Remark(hottest(lines))]
        return
    yield names(hottest(lines))
    cheaper = [_less_work(case, part)] if part else []
    if lines and (field := lines[0].line.removeprefix(_DECODING)) != lines[0].line:
        yield advise(f"fields= without {field} if training does not use it, or else a cheaper encoding of it")
        cheaper = []  # which would be about the shards
    yield from _deferring(case)
    yield from workers.more(case, *cheaper)


def untimed(case: Case) -> Remarks:
    if case.activity in ("unknown", "blocked") or case.cause == "unknown":
        yield Remark(hottest(case.facts.hot_lines()))


def device_decoding(case: Case) -> Remarks:
    if case.is_ours and case.setup.workers < 2:
        yield advise("num_workers=2, so that two batches are decoded at once, and beside the step")
    yield advise("shardscope.images.load in place of deferred for some or all images, with more workers")
    yield advise("smaller stored images: the GPU decodes every pixel of a file, whatever the crop")


def first_calls(case: Case) -> float:
    """The share of the slow code's time that is in each worker's first call of it, if that is most."""
    lines, firsts = case.facts.hot_lines(case.part.stage), case.facts.all("first_call")
    seen, once = (sum(each.value for each in own) for own in (lines, firsts))
    is_most = case.cause == "slow_stage" and seen >= _LEAST_SECONDS and once > 0.6 * seen
    return min(once / seen, 1) if is_most else 0.0


def hottest(lines: list[Finding]) -> str:
    is_seen = sum(each.value for each in lines) >= _LEAST_SEEN_SECONDS
    return f"The hottest lines: {shares(lines)}." if is_seen else ""


def _held_up(case: Case, lines: list[Finding]) -> Remarks:
    """Nothing, if its time is steady work."""
    setup, (_, activity, name, _) = case.setup, case.part
    running, blocked, gil = (
        case.basis.total(metrics.CODE_SECONDS, activity=activity, name=name, state=state)
        for state in ("running", "blocked", "gil")
    )
    if (seconds := running + blocked + gil) < _LEAST_SECONDS:
        return
    if share := first_calls(case):
        line = by_line(case.facts.all("first_call"))[0].line
        yield names(
            f"{share:.0%} of its time comes once, in each worker's first call{line and ', at ' + line}.", True
        )
        if case.is_ours and not setup.persistent:
            change = "persistent_workers=True, so that only the first epoch pays for the first call"
            left = case.if_costing(1 - share + share / setup.passes, activity, name=name)
            yield advise(change, left if setup.passes > 1 else None)
        yield advise("doing that work before the loop, so that forked workers inherit its result")
    elif blocked + gil < running:
        return
    elif gil > blocked:
        yield names(
            f"For {1 - running / seconds:.0%} of its time, another thread of its process holds the GIL.", True
        )
        yield advise("less Python work in the other thread, or a process of its own for it")
        if case.is_ours and not setup.workers:
            yield advise(
                "num_workers=1 or more, since a worker has its own GIL; the step still shares this one"
            )
    else:
        at = f", at {lines[0].line}" if lines else ""
        # Workers that take turns at a lock are never all at one line: its holder is further on.
        elsewhere = sum(each.value for each in lines[1:]) / sum(each.value for each in lines) if lines else 0
        take_turns = setup.workers > 1 and elsewhere >= 0.5 / setup.workers
        yield names(f"It is blocked, not running, for {blocked / seconds:.0%} of its time{at}.", take_turns)
        yield from () if take_turns else workers.deeper_queues(case)
        change = f"shorter waits in {case.part.words}{at}, such as for a lock, a disk or a server"
        yield advise(f"{change}: at half the time", case.if_costing(0.5, activity, name=name))
        if not take_turns:
            unless = "; but not if workers take turns at what blocks them"
            yield from (
                e._replace(change=e.change + unless * (e.left is not None)) for e in workers.more(case)
            )


def _deferring(case: Case) -> Remarks:
    """Without a forecast, since the GPU's rate of decoding has not been measured in this job."""
    work = by_label(case.basis, metrics.WORK_SECONDS, "activity")
    is_much = work.get("jpeg_decode", 0.0) > sum(work.get(each, 0.0) for each in _CHEAPER) / 3
    if is_much and case.whole.total(metrics.DEVICE_IDLE):
        yield advise(
            "shardscope.images.deferred on the files' bytes, which decodes them on the GPU: it needs "
            'shardscope[gpu], and device="cuda" on a shardscope.DataLoader'
        )


def _less_work(case: Case, part: Part) -> Remark:
    _, activity, name, _ = part
    if activity == "decompress":
        return advise(_cheaper(case, part), case.if_costing(0.1 * case.setup.slow_to_decompress, activity))
    return advise(f"{_cheaper(case, part)}, at half the cost", case.if_costing(0.5, activity, name=name))


def _cheaper(case: Case, part: Part) -> str:
    if part.activity == "decompress" and case.setup.slow_to_decompress:
        return "shards without gzip, bzip2 or xz: zstd is far cheaper"
    if part.name:
        return f"a cheaper {part.name}" + " or, if it is not random, running it once with dataset.write()" * (
            not case.setup.writes
        )
    return _CHEAPER.get(part.activity, _CHEAPER["transform"])
