"""Reads that succeed, but slowly."""

import math

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.explain import words
from shardscope_telemetry.explain.remarks import workers
from shardscope_telemetry.explain.remarks.case import Case, Remark, Remarks, advise, explains, names
from shardscope_telemetry.explain.tails import bound_of, late_answers
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.lines import shares
from shardscope_telemetry.loaders import LoaderSettings
from shardscope_telemetry.vitals import readings_of, sized

SMALL_OBJECT_BYTES, _HUGE_OBJECT_BYTES = 256 << 10, 256 << 20
_MOST_CONNECTIONS = 64  # for a worker; more only compete for its GIL
FAR_SECONDS, _NEAR_SECONDS = 0.1, 0.02  # to a store's first byte
_QUEUED_TIMES = 10
_SLOW_RATE = 5e6  # bytes a second
READING = ("first_byte", "body", "storage")
_UNEVEN = "Some requests are answered far later than the rest, whatever their object."
_WHAT_SERVES = (
    "a look at what serves them: one slow server behind a load balancer, or a limit on connections, which "
    "ReadAhead(connections=) can stay under"
)


def bandwidth(case: Case) -> Remarks:
    lines = [each for each in case.facts.all("hot_line") if each.detail == "storage"]
    is_asked = (
        sum(each.value for each in lines) > case.basis.total(metrics.STAGE_SECONDS, stage="storage") / 2
    )
    if is_asked:
        yield names(
            f"Your code makes these reads itself, one at a time and with no read-ahead, at {shares(lines)}."
        )
    if not case.is_ours:
        change = "more reads at once: more workers, which need no more cores as they are mostly blocked"
        if not case.basis.total(metrics.STAGE_SECONDS, stage="parse"):
            change += "; or a shardscope.StreamingDataset, which reads ahead and times each stage"
        elif is_asked:
            change += (
                "; or shardscope.DataLoader(dataset, sampler=), which reads ahead, in place of dataset[i]"
            )
        yield advise(change)
    elif is_asked or (case.found.part and not case.part.source):  # what `open()` reads has no dataset
        change = "the data that a stage reads for itself, stored in the samples or loaded once"
        yield from workers.more(case, advise(change, case.if_cured()))
    else:
        yield from _read_ahead(case, case.basis.of_dataset(case.found.part and case.part.source))


def _read_ahead(case: Case, ledger: Ledger) -> Remarks:
    setup, is_latency = case.setup, case.activity == "first_byte"
    size = ledger.total(metrics.READ_BYTES, source="store") / max(ledger.total(metrics.STREAMS), 1)
    room = max(setup.budget_bytes - setup.window_bytes, setup.budget_bytes // 3) // max(size, 1)
    if is_latency and late_answers(ledger):
        yield explains(_UNEVEN, _WHAT_SERVES)
    if not is_latency and 0 < (rate := (readings := readings_of(ledger)).get("rate", 0)) < _SLOW_RATE:
        yield names(
            f"The reads bring {sized(rate * max(readings.get('at_once', 1), 1))}/s in all, and only "
            f"{sized(rate)}/s on each connection: the link is full, or the store limits that rate."
        )
    if not is_latency and setup.object_bytes > max(case.whole.total(metrics.READ_BYTES), _HUGE_OBJECT_BYTES):
        change = "shardscope rewrite, for many smaller shards, if the link is not full"
        yield Remark("All reads are of one or two objects, and some stores limit each.", change, "names")
    at_once = max(min(setup.connections or math.inf, room), 1)
    are_few = at_once < (_MOST_CONNECTIONS if setup.connections == at_once else _MOST_CONNECTIONS / 4)
    if are_few:
        too_slow = 1 / max(1 - case.waiting, 0.01)
        wanted = min(math.ceil(2 * too_slow * at_once), _MOST_CONNECTIONS)
        change = _with_room(setup, setup.connections and max(wanted, setup.connections), wanted, size)
        change += f", for more reads at once{'' if is_latency else ', unless the link is full'}"
        # A pass's first batch waits for one whole read, however many are made at once.
        each = ledger.total(metrics.REQUEST_SECONDS) / max(ledger.total(metrics.STREAMS), 1)
        firsts = min(each * setup.passes, case.facts.first_waits)
        least = firsts / max(case.view.lost.causes.get("bandwidth", 0.0), firsts, 1e-9)
        yield advise(change, case.if_costing(max(at_once / wanted / too_slow, least), *READING))
    if is_latency:
        yield from _late_first_bytes(case, ledger, size)
    else:  # a job cannot tell, since its other workers and ranks share the link
        yield advise("shardscope doctor on this machine, which measures whether more connections bring more")
    if not setup.cached and setup.passes > 1:
        change = "cache_dir=, since each epoch reads the data again; this holds once it is filled"
        yield advise(change, case.if_costing(0, *READING))


def _late_first_bytes(case: Case, ledger: Ledger, size: float) -> Remarks:
    setup = case.setup
    if 0 < 4 * size < (largest := min(setup.object_bytes, setup.range_bytes)):
        change = (
            f"preshuffled=True, on data that is stored in random order: the shuffle now reads only "
            f"{sized(size)} at a time"
            if setup.window_bytes
            else f"larger reads: one brings {sized(size)} of an object of {sized(setup.object_bytes)}, "
            "as with a sampler, tiny row groups or microshards"
        )
        yield advise(change, case.if_costing(size / largest, "first_byte"))
    elif 0 < size < SMALL_OBJECT_BYTES:
        change = f"shardscope pack, for fewer and larger objects: a read now brings {sized(size)}"
        yield advise(change, case.if_costing(0, "first_byte"))
    quickest, usual = (bound_of(ledger, metrics.FIRST_BYTE, share) for share in (0, 0.5))
    if usual >= max(_QUEUED_TIMES * quickest, FAR_SECONDS):
        yield names(
            f"The store or its line is busy, not far: the quickest answers took under {quickest:g} s, and "
            f"the rest queue, at {case.readings.get('requests', 0):,.0f} requests a second."
        )
        yield advise("a store or gateway that serves more requests a second, or less other traffic to it")
    elif (latency := readings_of(ledger).get("latency", 0.0)) > FAR_SECONDS:
        change = "a store that answers sooner, such as a bucket in the same region as this machine"
        if bound_of(case.whole, metrics.FIRST_BYTE, 0) * _QUEUED_TIMES <= usual:
            change = "a store that answers as soon as it did: look at its load and health, and at the network"
        yield advise(change, case.if_costing(_NEAR_SECONDS / latency, "first_byte"))


def connecting(case: Case) -> Remarks:
    change = "a quicker name server, or a caching one on this machine"
    if case.activity == "connect":
        change = "a quicker way to the store: look at any proxy or firewall, and at lost packets"
    yield advise(change, case.if_costing(0, case.activity))


def slow_objects(case: Case) -> Remarks:
    """Objects are to blame only if their own reads can account for the late answers."""
    worst, late = case.facts.culprits("slow_object", case.view.ledger), late_answers(case.view.ledger)
    reads_each = math.ceil(case.setup.object_bytes / max(case.readings.get("read", 0), 1)) * case.setup.passes
    if late and reads_each and late.many > 2 * reads_each * max(len(worst), 1):
        yield explains(_UNEVEN, _WHAT_SERVES)
        return
    if worst:
        yield names(f"The time went to {words.listed((each.url, each.value) for each in worst)}.")
    yield advise(f"shardscope doctor{' ' + worst[0].url if worst else ''}, to see whether reads stay slow")


def disks(case: Case) -> Remarks:
    setup, cured = case.setup, case.if_cured()
    if case.cause == "cache_disk":
        yield advise(
            "cache_dir= on a faster disk, or no cache_dir= if the store is quicker than this disk", cured
        )
        return
    if case.is_ours:
        larger = setup._replace(budget_bytes=max(2 * setup.budget_bytes, 3 * setup.window_bytes))
        yield advise(f"{read_ahead_of(larger)}, or a lower shuffle_bytes=, so that nothing spills", cured)
    yield advise("TMPDIR on a faster disk", cured)


def _with_room(setup: LoaderSettings, connections: int, reads: int, size: float) -> str:
    """In whole MiB, with room for as many bytes again that have come and are not used yet."""
    under_way = reads * min(size, setup.range_bytes or size)
    needed = math.ceil((2 * under_way + setup.window_bytes) / (1 << 20)) << 20
    return read_ahead_of(
        setup._replace(connections=connections, budget_bytes=max(setup.budget_bytes, needed))
    )


def read_ahead_of(setup: LoaderSettings) -> str:
    """Without `connections=` where `setup` has none, so that read-ahead finds its own number."""
    connections = f"connections={setup.connections}, " if setup.connections else ""
    sizes = (
        f"{size >> 20} << 20" if size % (1 << 20) == 0 else size
        for size in (setup.budget_bytes, setup.range_bytes)
    )
    return "read_ahead=shardscope.ReadAhead({}budget_bytes={}, range_bytes={})".format(connections, *sizes)
