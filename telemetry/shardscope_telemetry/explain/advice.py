"""What to do about each cause, and the waiting that it should leave. `benchmarks/advice.py` tries it."""

import math
from collections.abc import Iterator

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.breakdown import Part, breakdown_of
from shardscope_telemetry.explain import evidence, words
from shardscope_telemetry.explain.blame import Blame
from shardscope_telemetry.explain.code import Delay, delay_of
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.explain.forecast import Forecast
from shardscope_telemetry.explain.words import counted
from shardscope_telemetry.ledger import Ledger, by_label
from shardscope_telemetry.loaders import LoaderSettings
from shardscope_telemetry.vitals import readings_of, sized

_LEAST_GAIN = 0.1  # of the waiting, for a change to be worth advising
_MOST_CONNECTIONS = 64  # for a worker; more only compete for its GIL
_MOST_PREFETCHED, _MANY_PAGES = 64, 20
_PREFETCHED_BYTES = 4 << 30  # of a rank, at most
_DECODING = "decoding the field "
_MOST_TIMES = 8  # the workers or cores that there are; further than that, a forecast is a guess
_SMALL_OBJECT_BYTES = 256 << 10
_PHOTO_BYTES = 16 << 10  # a mean sample of text is smaller
_FAR_SECONDS, _NEAR_SECONDS = 0.1, 0.02  # to a store's first byte
_CHEAPER = {
    "parse": "data that is cheaper to parse: few fields, large row groups, and arrays as bytes, not text",
    "hash": "less data to check: smaller samples",
    "transform": "a cheaper transform, or one that runs on the GPU",
    "jpeg_decode": "smaller stored images",
    "gc": "fewer lasting Python objects in the workers, as by arrays in place of lists, and no gc.collect()",
    "collate": "a cheaper collate_fn",
    "handover": "batches of a few arrays or tensors, in place of many Python objects",
    "encode": "values that are bytes already, or a format that is quicker to encode",
    "upload": "a faster link or disk for the folder that is written",
    "computing": "cheaper code in the dataset or its collate_fn",
}
_AFTER_FORK = (
    "if that line uses a lock, client or thread pool that the worker inherited by fork, making it anew in "
    'worker_init_fn, or multiprocessing_context="forkserver"'
)
# Where the cure is to remove the cause.
_CURES = {
    "retries": ["a store, proxy or network that fails fewer requests: the log has the cause of each retry"],
    "throttled": [
        "fewer requests from all the jobs that share the store, or a higher limit from whoever runs it"
    ],
    "cache_disk": ["cache_dir= on a faster disk, or no cache_dir= if the store is quicker than this disk"],
    "spill_disk": ["TMPDIR on a faster disk"],
    "receiving": ["batches of a few arrays or tensors, in place of many Python objects"],
    "shared_memory": [
        "a larger /dev/shm: docker run --shm-size=8g or, on Kubernetes, an emptyDir with medium: Memory"
    ],
}

# A change, and the share of waiting that it should leave; None where it only says where to look.
Advice = Iterator[tuple[str, float | None]]


def advice_for(found: Blame, ledger: Ledger, whole: Ledger, facts: Facts, stated: float) -> Iterator[str]:
    """Forecasts start from `ledger`, which may be worse than the share that the verdict has `stated`."""
    adviser = _Adviser(found, ledger, whole, facts)
    now = adviser.forecast.waiting()
    for line, left in adviser.all():
        if left is None or not found.share:
            yield line
        elif left * (1 - now) <= (1 - _LEAST_GAIN) * now * (1 - left):  # as seconds, for the same steps
            if left >= 0.95:  # as in a loop that does no work, however quick the loader is
                yield line
            elif left < stated:
                yield f"{line} (should leave about {left:.0%} waiting)"
            else:
                yield f"{line} (should take about {100 * (now - left):.0f} points off the present {now:.0%})"


class _Adviser:
    def __init__(self, found: Blame, ledger: Ledger, whole: Ledger, facts: Facts) -> None:
        self._whole, self._delay = whole, delay_of(found, ledger, facts)
        self._cause, self._part = found.cause, found.part or Part(found.cause, found.stage)
        self._source = found.part and found.part.source  # None in an older record
        self._ledger, self._facts, self._setup = ledger, facts, facts.setup(ledger)
        self._writes = bool(self._setup and self._setup.writes)
        self.forecast = Forecast(ledger, self._setup)

    def all(self) -> Advice:
        cause, setup = self._cause, self._setup
        if self._part.activity == "paused":
            yield "finding what pauses them, such as cpulimit, a scheduler or a profiler", None
            return
        if self._delay:
            yield from self._for_delay(self._delay)
            return
        if cause == "receiving" and evidence.is_trifling(self._ledger):
            yield "a larger batch_size, here of twice the samples", self._if_costing(0.5, "receive")
            return
        if cause in ("slow_stage", "receiving") and evidence.is_bulky(self._ledger):
            change = "smaller batches in bytes: narrow dtypes such as uint8, widened or expanded on the GPU"
            yield f"{change}, at half the size", self._if_costing(0.5, "collate", "handover", "receive")
            return
        # What a stage reads with `open()` has no dataset.
        is_asked = self._source == "" or bool(evidence.reading_lines(self._ledger, self._facts))
        is_by_stage = cause == "bandwidth" and setup is not None and is_asked
        if cause == "slow_stage" and (field := self._decoded_field()):
            yield f"if training does not use it, fields= without {field}", None
        if cause in ("slow_stage", "cpu") or is_by_stage:
            yield from self._workers_or_cores()
        if cause in ("slow_stage", "cpu"):
            yield from self._deferring()
        if cause in ("slow_stage", "cpu"):
            parts = (each for each in breakdown_of(self._ledger).parts if each.cause == "slow_stage")
            if part := self._part if cause == "slow_stage" else next(parts, None):
                yield self._cheaper(part)
        elif is_by_stage:
            yield (
                "the data that a stage reads for itself, stored in the samples or loaded once",
                self._cured(),
            )
        elif cause == "bandwidth":
            yield from self._faster_reads(setup) if setup else self._faster_foreign_reads()
        elif cause == "credentials":
            yield from self._for_keys()
        elif cause == "startup":
            yield from self._quicker_start()
        elif cause == "device_decode":
            if setup and setup.workers < 2:
                yield "num_workers=2, so that two batches are decoded at once, and beside the step", None
            yield (
                "shardscope.images.load in place of deferred for some or all images, with more workers",
                None,
            )
            yield "smaller stored images: the GPU decodes every pixel of a file, whatever the crop", None
        elif cause == "filter" and not self._writes:
            change = f"run {self._part.name} once with dataset.write(), and train on what it keeps"
            yield (
                change,
                self.forecast.waiting(lambda part: 0.0 if part.stage in ("storage", "parse") else 1.0),
            )
        elif cause == "connecting":
            change = "a quicker name server, or a caching one on this machine"
            if self._part.activity == "connect":
                change = "a quicker way to the store: look at any proxy or firewall, and at lost packets"
            yield change, self._if_costing(0, self._part.activity)
        elif cause == "spill_disk" and setup:
            budget = max(2 * setup.budget_bytes, 3 * setup.window_bytes)
            yield (
                f"{_read_ahead(setup, budget)}, or a lower shuffle_bytes=, so that nothing spills",
                self._cured(),
            )
        elif cause == "throttled" and setup and setup.connections > 1:
            fewer = _read_ahead(
                setup._replace(connections=max(setup.connections // 4, 1)), setup.budget_bytes
            )
            yield f"fewer connections than the {setup.connections} that each worker has: {fewer}", None
        if cause == "throttled" and setup and 0 < setup.object_bytes < _SMALL_OBJECT_BYTES:
            yield (
                "fewer and larger objects, by shardscope pack or rewrite: each now takes its own request",
                None,
            )
        if cause == "throttled" and setup and not setup.cached:
            yield "cache_dir=, so that later epochs make no requests", None
        yield from ((line, self._cured()) for line in _CURES.get(cause, ()))
        yield from self._for_incident()

    def _decoded_field(self) -> str:
        lines = self._facts.hot_lines(self._part.stage)
        return lines[0].line.removeprefix(_DECODING) if lines and lines[0].line.startswith(_DECODING) else ""

    def _cured(self) -> float:
        if self._cause == "shared_memory":
            return self._if_costing(0, "handover", "receive", "unknown")
        # A hang is a slow sample until it has lasted, and an outage is retries.
        same = {"hang": "slow_sample", "outage": "retries"}.get(self._cause)
        return self.forecast.waiting(lambda part: float(part.cause not in (self._cause, same)))

    def _if_costing(self, share: float, *activities: str, name: str = "") -> float:
        return self.forecast.waiting(
            lambda part: share if part.activity in activities and part.name == name else 1
        )

    def _workers_or_cores(self) -> Advice:
        forecast, setup, cores = self.forecast, self._setup, self.forecast.cores
        known_cores = counted(cores, "core") if math.isfinite(cores) else ""
        if setup is None or not forecast.is_known:
            if self._cause == "cpu":
                yield "more cores for this rank", self._cured()
            elif known_cores:
                yield f"a worker for each core, if the loader has fewer; this rank has {known_cores}", None
            return
        have = f"you have {setup.workers}" + (known_cores and f", and {known_cores}")
        needed, most = (
            forecast.workers_needed,
            min(forecast.most_useful_workers, _MOST_TIMES * max(setup.workers, 1)),
        )
        count = min(needed or most, most)
        stops = evidence.stops(self._ledger)
        if self._cause != "cpu" and forecast.load < (1.2 if stops else 0.9) * setup.workers:
            ahead = stops.mean / forecast.step_seconds / setup.workers if stops else 0
            room = _PREFETCHED_BYTES / setup.workers / max(readings_of(self._ledger).get("batch", 0), 1)
            depth = max(4 * setup.prefetch, 8, min(math.ceil(2 * ahead), _MOST_PREFETCHED))
            depth = max(min(depth, int(room)), setup.prefetch + 1)
            yield (
                f"prefetch_factor={depth}: on average the workers about keep up, but batches come unevenly",
                None,
            )
        if self._cause != "cpu" and count > setup.workers:
            left = forecast.waiting(workers=count)
            effect = "end the waiting" if count == needed and left < 0.05 else "cut the waiting"
            if forecast.is_idle_loop:
                effect = "be faster, though a loop that does no work will always wait"
            yield f"{counted(count, 'worker')} would {effect}; {have}", left
        if self._cause == "cpu" and setup.workers > 2 * most:
            yield f"fewer workers: {most} would do as much, and the rest only queue; {have}", None
        part = min(_MOST_TIMES * cores / max(forecast.cores_needed, 1e-9), 1.0)
        wanted = max(math.ceil(part * forecast.load), setup.workers)
        wanted_cores = math.ceil(round(part * forecast.cores_needed, 2))
        if forecast.is_idle_loop:
            if self._cause == "cpu" or count <= setup.workers:
                yield f"more cores, though a loop that does no work will always wait; {have}", None
        elif wanted_cores > cores:
            change = (
                f"{counted(wanted_cores, 'core')} for this rank, with {counted(wanted, 'worker')}; {have}"
            )
            shared = "counting affinity, cgroup quota and the other ranks on the host"
            yield f"{change}, {shared}", forecast.waiting(workers=wanted, cores=wanted_cores)
        elif self._cause == "cpu":
            yield (
                f"cores for the workers alone: something else keeps this rank's {known_cores} busy",
                forecast.waiting(cores=cores),
            )
        elif setup.partitions and wanted > setup.partitions:
            change = f"a larger partitions=: this rank has {setup.partitions}, and work for {wanted} workers"
            yield change, forecast.waiting(workers=wanted)

    def _deferring(self) -> Advice:
        """Without a forecast, since the GPU's rate of decoding has not been measured in this job."""
        if not self._whole.total(metrics.DEVICE_IDLE):
            return
        work = by_label(self._ledger, metrics.WORK_SECONDS, "activity")
        change = (
            "shardscope.images.deferred on the files' bytes, which decodes them on the GPU: it needs "
            'shardscope[gpu], and device="cuda" on a shardscope.DataLoader'
        )
        size = self._whole.total(metrics.READ_BYTES) / max(self._whole.total(metrics.SAMPLES), 1)
        may_hold_photos = size >= _PHOTO_BYTES and not work.get("device_decode")
        if work.get("jpeg_decode", 0.0) > sum(work.get(each, 0.0) for each in _CHEAPER) / 3:
            yield change, None
        elif self._part.activity in ("parse", "transform") and may_hold_photos:
            yield f"if that time goes to decoding JPEGs, {change}", None  # other decoders are not timed apart

    def _cheaper(self, part: Part) -> tuple[str, float]:
        _, activity, name, _ = part
        if activity == "decompress":
            if self._setup and self._setup.slow_to_decompress:
                return "shards without gzip, bzip2 or xz: zstd is far cheaper", self._if_costing(
                    0.1, activity
                )
            return "shards that are not compressed", self._if_costing(0, activity)
        change = _CHEAPER.get(activity, _CHEAPER["transform"])
        if name:
            change = f"a cheaper {name}" + (
                "" if self._writes else ", or running it once with dataset.write()"
            )
        return f"{change}, at half the cost", self._if_costing(0.5, activity, name=name)

    def _for_delay(self, delay: Delay) -> Advice:
        setup, (_, activity, name, _) = self._setup, self._part
        if delay.kind == "first_call":
            if setup and not setup.persistent:
                change = "persistent_workers=True, so that only the first epoch pays for the first call"
                left = self._if_costing(1 - delay.share + delay.share / setup.passes, activity, name=name)
                yield change, left if setup.passes > 1 else None
            yield "doing that work before the loop, so that forked workers inherit its result", None
        elif delay.kind == "gil":
            yield "less Python work in the other thread, or a process of its own for it", None
            if setup and not setup.workers:
                yield (
                    "num_workers=1 or more, since a worker has its own GIL; the step still shares this one",
                    None,
                )
        else:
            change = f"shorter waits in {self._part.words}{delay.at}, such as for a lock, a disk or a server"
            yield f"{change}: at half the time", self._if_costing(0.5, activity, name=name)
            if delay.may_scale:
                unless = "; but not if workers take turns at what blocks them"
                for line, share in self._workers_or_cores():
                    yield line if share is None else line + unless, share

    def _for_keys(self) -> Advice:
        if evidence.failed_refreshes(self._ledger):
            yield (
                "a healthier issuer of the keys: the log has each failed refresh and its cause",
                self._cured(),
            )
            return
        if evidence.early_refusals(self._whole):
            if self._facts.ending:
                return  # the error says where the keys are from
            yield (
                "a true expiry for the keys: check expires_at, this machine's clock, and what revokes them",
                None,
            )
        yield "a quicker issuer of the keys", self._cured()

    def _faster_reads(self, setup: LoaderSettings) -> Advice:
        ledger, reading = self._ledger.of_dataset(self._source), ("first_byte", "body", "storage")
        size = ledger.total(metrics.READ_BYTES, source="store") / max(ledger.total(metrics.STREAMS), 1)
        room = max(setup.budget_bytes - setup.window_bytes, setup.budget_bytes // 3) // max(size, 1)
        is_latency, latency = self._part.activity == "first_byte", readings_of(ledger).get("latency", 0.0)
        if setup.reads_all_columns and not is_latency:
            yield (
                "columns=[...] with only those that training uses, if it leaves any out: all are fetched now",
                None,
            )
        at_once = max(min(setup.connections or math.inf, room), 1)
        are_few = at_once < (_MOST_CONNECTIONS if setup.connections == at_once else _MOST_CONNECTIONS / 4)
        if are_few:
            too_slow = 1 / max(1 - self.forecast.waiting(), 0.01)
            wanted = min(math.ceil(2 * too_slow * at_once), _MOST_CONNECTIONS)
            more = setup._replace(connections=setup.connections and max(wanted, setup.connections))
            change = _read_ahead(more, _budget_for(wanted, size, setup))
            change += f", for more reads at once{'' if is_latency else ', unless the link is full'}"
            yield change, self._if_costing(at_once / wanted / too_slow, *reading)
        if is_latency and 0 < 4 * size < (largest := min(setup.object_bytes, setup.range_bytes)):
            change = (
                f"larger reads: one brings {sized(size)} of an object of {sized(setup.object_bytes)}, "
                "as with a sampler, tiny row groups or microshards"
            )
            if setup.window_bytes:
                change = (
                    "preshuffled=True, on data that is stored in random order: the shuffle now reads only "
                    f"{sized(size)} at a time"
                )
            yield change, self._if_costing(size / largest, "first_byte")
        elif is_latency and 0 < size < _SMALL_OBJECT_BYTES:
            change = f"shardscope pack, for fewer and larger objects: a read now brings {sized(size)}"
            yield change, self._if_costing(0, "first_byte")
        if is_latency and (evidence.unqueued(ledger) or evidence.unqueued(self._whole)):
            yield "a store that can serve more, or less other traffic to it", None
        elif is_latency and latency > _FAR_SECONDS:
            change = "a store that answers sooner, such as a bucket in the same region as this machine"
            yield change, self._if_costing(_NEAR_SECONDS / latency, "first_byte")
        elif not is_latency:
            if (stored := readings_of(ledger).get("stored", 0)) > _SMALL_OBJECT_BYTES:
                change = f"fewer bytes than {sized(stored)} a sample, without what training does not use"
                yield f"{change}: at half the size", self._if_costing(0.5, *reading)
            yield "a faster link or disk for the data: shardscope doctor measures its rate", None
            if not setup.connections and not are_few:  # read-ahead takes slow transfers for a full link
                budget = _budget_for(_MOST_CONNECTIONS, size, setup)
                change = _read_ahead(setup._replace(connections=_MOST_CONNECTIONS), budget)
                yield f"if the doctor finds that connections add up, {change}", None
        if not setup.cached:
            change = "cache_dir=, though its gain, and this forecast, hold only from the second epoch on"
            yield change, self._if_costing(0, *reading)

    def _faster_foreign_reads(self) -> Advice:
        yield (
            "more reads at once: the loader spends its time blocked, so more workers need no more cores",
            None,
        )
        if not self._ledger.total(metrics.STAGE_SECONDS, stage="parse"):
            yield "a shardscope.StreamingDataset, which reads ahead and times each stage", None
        elif evidence.reading_lines(self._ledger, self._facts):
            yield (
                "shardscope.DataLoader(dataset, sampler=) in place of dataset[i], since that reads ahead",
                None,
            )

    def _quicker_start(self) -> Advice:
        setup = self._setup
        if self._part.activity == "open":
            yield "shardscope index, so that a manifest stands in for the listing, if there is none", None
            if self._ledger.total(metrics.ATTEMPTS, operation="list") >= _MANY_PAGES:
                yield (
                    "a narrower prefix or explicit names: all that lies under a pattern's folder is listed",
                    None,
                )
            return
        if self._part.activity == "seek":
            yield (
                "resuming with state_dict() and load_state_dict(), which need not read what came before",
                None,
            )
            return
        if self._part.activity == "sampler":
            yield (
                "a cheaper sampler: draw all of an epoch's indices at once, with NumPy or torch",
                self._if_costing(0, "sampler"),
            )
            return
        if self._part.activity == "decoder_start":
            yield (
                "a TRITON_CACHE_DIR that outlasts the job, so that the resizing kernel is compiled once",
                None,
            )
            return
        change = "persistent_workers=True, so that only the first epoch waits for workers to start"
        if setup is None:
            yield change, None
        elif setup.workers and not setup.persistent and setup.passes > 1:
            yield change, self._if_costing(1 / setup.passes, "startup")
        yield (
            "fewer imports at the top of the script, and a cheaper worker_init_fn",
            self._if_costing(0, "startup"),
        )

    def _for_incident(self) -> Advice:
        """For the causes that no amount of workers or read-ahead helps."""
        cause, facts, setup = self._cause, self._facts, self._setup
        failure = facts.first("failure")
        if cause in ("outage", "retries") and failure and "CERTIFICATE_VERIFY_FAILED" in failure.detail:
            yield (
                "the store's present certificate in AWS_CA_BUNDLE or REQUESTS_CA_BUNDLE, if it is sound",
                None,
            )
        elif cause == "outage":
            yield "shardscope doctor on this machine, to tell the store's fault from the network's", None
            if setup and facts.ending and facts.ending.cause == "outage":
                yield f"a longer Retry.outage_seconds than {setup.outage_seconds:g}, to ride it out", None
        elif cause == "slow_object":
            slow = facts.culprits("slow_object", self._ledger)
            yield (
                f"shardscope doctor{(slow and ' ' + slow[0].url) or ''}, to see whether reads stay slow",
                None,
            )
        elif cause in ("slow_sample", "hang"):
            found = facts.long_call(cause)
            if cause == "hang" and found and facts.is_first_call(found):
                yield _AFTER_FORK, None
                return
            if found and found.line:
                limit = "a time limit on" if cause == "hang" else "a limit on the work of"
                yield f"{limit} {found.line}", self._cured()
            if found and found.sample and (cause == "hang" or facts.culprits("slow_sample", self._ledger)):
                yield f"mend or filter out {words.sample(found)}, and any that are like it", None
            if not found or not (found.line or found.sample):
                yield "the log's line for the overdue batch, which says what each worker is doing", None
        elif cause == "worker_died":
            death = facts.first("death")
            if death is None or "SIGKILL" in death.detail:
                yield (
                    "the kernel's log (dmesg): if memory ran out, look for what a stage or collate_fn keeps, "
                    "give the job more, or lower shuffle_bytes",
                    None,
                )
            if death and death.sample:
                yield (
                    f"the same code on {words.sample(death)} with num_workers=0, to see if it is at fault",
                    None,
                )
        elif cause == "memory":
            yield (
                "look for what the transform, a stage or collate_fn keeps, such as a cache without a limit",
                None,
            )
            if setup and setup.persistent:
                yield "persistent_workers=False meanwhile, which frees the memory after each epoch", None


def _budget_for(reads: int, size: float, setup: LoaderSettings) -> int:
    """In whole MiB, with room for as many again that have come and are not used yet."""
    needed = 2 * reads * min(size, setup.range_bytes or size) + setup.window_bytes
    return max(setup.budget_bytes, math.ceil(needed / (1 << 20)) << 20)


def _read_ahead(setup: LoaderSettings, budget: int) -> str:
    """Without `connections=` where `setup` has none, so that read-ahead finds its own number."""
    connections = f"connections={setup.connections}, " if setup.connections else ""
    sizes = (f"{size >> 20} << 20" if size % (1 << 20) == 0 else size for size in (budget, setup.range_bytes))
    return "read_ahead=shardscope.ReadAhead({}budget_bytes={}, range_bytes={})".format(connections, *sizes)
