"""The causes that no amount of workers or read-ahead helps."""

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.explain import words
from shardscope_telemetry.explain.remarks.case import Case, Remark, Remarks, advise, names
from shardscope_telemetry.explain.words import megabytes
from shardscope_telemetry.findings import Finding


def long_call(case: Case) -> Remarks:
    facts, is_hang = case.facts, case.cause == "hang"
    found = facts.long_call(case.cause)
    if found:
        yield names(_stuck(case, found) if is_hang else _slowest(case, found))
    elif is_hang and facts.ending and facts.ending.cause == "hang":
        yield advise("a longer timeout=, or smaller batches")
    if not found or not (found.line or found.sample):
        yield advise("the log's line for the overdue batch, which says what each worker is doing")
    elif is_hang and facts.is_first_call(found):
        yield advise(
            "if that line uses a lock, client or thread pool that the worker inherited by fork, making it "
            'anew in worker_init_fn, or multiprocessing_context="forkserver"'
        )
    else:
        if found.line:
            limit = "a time limit on" if is_hang else "a limit on the work of"
            yield advise(f"{limit} {found.line}", case.if_cured())
        if found.sample and (is_hang or facts.culprits("slow_sample", case.basis)):
            yield advise(
                f"mend or filter out {words.sample(found)}, and any that are like it", case.if_cured()
            )


def _stuck(case: Case, found: Finding) -> str:
    on = f" on {words.sample(found)}" if found.sample else ""
    on = " in its first call" if case.facts.is_first_call(found) else on
    state = "has been stuck" if found.kind == "stuck" else "was stuck"
    who = "the loader" if found.worker is None and not found.line else words.who(found)
    return f"{who.capitalize()} {state} for {found.value:.0f} s{on}{found.line and ', at ' + found.line}."


def _slowest(case: Case, found: Finding) -> str:
    name, at = words.sample(found), found.line and f", at {found.line}"
    sizes = [each.value for each in case.facts.all("large_sample") if words.sample(each) == name]
    size = f" ({megabytes(sizes[0])})" if sizes and sizes[0] >= 1e5 else ""
    others = [
        (words.sample(e), e.value) for e in case.facts.all("slow_sample")[1:3] if words.sample(e) != name
    ]
    more = f" Others were {words.listed(others)}." if others else ""
    return f"The slowest was {name}{size}, which took {words.lasting(found.value)}{at}.{more}"


def death(case: Case) -> Remarks:
    found, count = case.facts.first("death"), case.view.ledger.total(metrics.WORKER_RESTARTS)
    if found:
        memory = f" with {megabytes(found.value)} of memory" if found.value else ""
        on = f", on {words.sample(found)}" if found.sample else ""
        more = f", the latest of {count:,.0f} deaths" if count > 1 else ""
        yield names(f"Worker {found.worker} {found.detail}{memory}{on}{more}.")
    if found is None or "SIGKILL" in found.detail:
        yield advise(
            "the logs of the kernel (dmesg) and of any daemon such as systemd-oomd: if it was for memory, "
            "look for what a stage or collate_fn keeps, give the job more, or lower shuffle_bytes"
        )
    if found and found.sample:
        yield advise(f"the same code on {words.sample(found)} with num_workers=0, to see if it is at fault")


def growth(case: Case) -> Remarks:
    if rate := case.whole.total(metrics.MEMORY_GROWTH):
        left, found = case.whole.total(metrics.MEMORY_AVAILABLE), case.facts.first("leak")
        grown = f": {words.who(found)} has gained {megabytes(found.value)}" if found else ""
        yield names(
            f"Memory is growing by {megabytes(rate * 60)} a minute{grown}. "
            f"The {megabytes(left)} left would run out in {words.time_span(left / rate)}."
        )
    yield advise("look for what the transform, a stage or collate_fn keeps, such as a cache without a limit")
    if case.setup.persistent:
        yield advise("persistent_workers=False meanwhile, which frees the memory after each epoch")


def later_pass(case: Case) -> Remarks:
    """An error names the sample that met it, which need not be what is wrong."""
    if case.facts.ending and case.facts.ending.sample and (passes := case.setup.passes) > 1:
        yield names(
            f"This was pass {passes} over the data, and no earlier one had that error. If those were whole, "
            "the sample has passed before: look for what is random, or has changed, as code on disk may."
        )


def halt(case: Case) -> Remarks:
    if found := case.facts.first("stepping"):
        yield names(f"It is at {found.line}.")
        failure = case.facts.first("failure")
        if failure and failure.time > found.time - found.value:
            yield names(f"Meanwhile a request has failed: {failure.detail.rstrip('.')}.")
    if case.setup.steps_may_differ and case.facts.job and case.facts.job.deadlock:
        yield Remark(
            'With uneven="keep", one rank can run out of batches first.', "the default uneven=", "names"
        )
