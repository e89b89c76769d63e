"""Every metric and span, declared once. The docs and the dashboards are generated from this."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

METRICS: dict[str, "Metric"] = {}
SPANS: dict[str, "SpanKind"] = {}


@dataclass(frozen=True, eq=False)
class Metric:
    """A metric under its Prometheus name. Outputs add the `run` and `rank` labels."""

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    # Each label's values; none for a label that holds the user's own text.
    labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    per_dataset: bool = True
    buckets: tuple[float, ...] = ()
    # How a gauge's values from the live processes become the rank's.
    combine: Callable[[Iterable[float]], float] = max
    label_names: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "label_names", ("dataset",) * self.per_dataset + tuple(self.labels))
        METRICS[self.name] = self


@dataclass(frozen=True, eq=False)
class SpanKind:
    """An event. Ending one gives its span, its log line and one more on the counter that it `counts`."""

    name: str
    help: str
    parent: str
    attributes: tuple[str, ...]
    counts: Metric | None = None
    # The level of its log line when all went well; an event with an error is at least a warning.
    level: Literal["debug", "info", "warning"] = "debug"

    def __post_init__(self) -> None:
        SPANS[self.name] = self


_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0)

STREAMS = Metric(
    "shardscope_streams_total",
    "counter",
    "Objects or ranges read.",
    {"outcome": ("ok", "failed", "cancelled")},
)
READ_BYTES = Metric("shardscope_read_bytes_total", "counter", "Bytes read.", {"source": ("store", "cache")})
FIRST_BYTE = Metric(
    "shardscope_first_byte_seconds", "histogram", "Time from a request to its answer.", buckets=_SECONDS
)
STREAM_THROUGHPUT = Metric(
    "shardscope_stream_throughput_bytes_per_second",
    "histogram",
    "Rate of each stream of 256 KiB or more, over the time spent reading it.",
    buckets=(1e5, 1e6, 5e6, 1e7, 2.5e7, 5e7, 7.5e7, 1e8, 2.5e8, 1e9),
)
_OPERATIONS = ("get", "head", "list", "put", "delete")
REQUEST_SECONDS = Metric(
    "shardscope_request_seconds_total",
    "counter",
    "Time that requests waited for their answer, and received it. Its rate is the requests in flight.",
    {"phase": ("first_byte", "body")},
)
ATTEMPTS = Metric(
    "shardscope_attempts_total", "counter", "Requests made to the store.", {"operation": _OPERATIONS}
)
OPERATIONS = Metric(
    "shardscope_operations_total",
    "counter",
    "Operations finished, however many attempts each took.",
    {"operation": _OPERATIONS, "outcome": ("ok", "retried", "failed", "cancelled")},
)
RETRIES = Metric(
    "shardscope_retries_total",
    "counter",
    "Attempts that failed and were made again.",
    {
        "reason": (
            "reset",
            "truncated",
            "timeout",
            "throttled",
            "server_error",
            "unreachable",
            "auth",
            "checksum",
            "pending",
        )
    },
)
RECONNECTS = Metric(
    "shardscope_watchdog_reconnects_total",
    "counter",
    "Connections that the watchdog replaced.",
    {"reason": ("slow", "stalled")},
)
DUPLICATES = Metric(
    "shardscope_duplicated_ranges_total",
    "counter",
    "Late ranges that were asked for a second time, by whether the duplicate finished first.",
    {"outcome": ("won", "lost")},
)
CREDENTIAL_REFRESHES = Metric(
    "shardscope_credential_refreshes_total",
    "counter",
    "Attempts to get keys, the first included.",
    {"outcome": ("ok", "unavailable", "rejected")},
    per_dataset=False,
)
CREDENTIAL_EXPIRY = Metric(
    "shardscope_credential_expiry_timestamp_seconds",
    "gauge",
    "When the keys in hand expire: the soonest among live processes.",
    per_dataset=False,
    combine=min,
)
CREDENTIAL_REFRESH_DUE = Metric(
    "shardscope_credential_refresh_due_timestamp_seconds",
    "gauge",
    "When the keys in hand were due to be replaced: the soonest among live processes. "
    "A time in the past means that a refresh is failing or hanging.",
    per_dataset=False,
    combine=min,
)
CREDENTIAL_FAILING = Metric(
    "shardscope_credential_refresh_failing",
    "gauge",
    "1 while the latest attempt to get keys has failed in any live process, else 0.",
    per_dataset=False,
)
SAMPLES = Metric("shardscope_samples_total", "counter", "Samples that the dataset has yielded.")
BATCHES = Metric("shardscope_batches_total", "counter", "Batches that the trainer has received.")
BATCH_BYTES = Metric(
    "shardscope_batch_bytes_total",
    "counter",
    "Bytes of the batches that came from workers: the memory of `arrays` and tensors, and pickled `objects`.",
    {"kind": ("arrays", "objects")},
)
SAMPLES_SKIPPED = Metric(
    "shardscope_samples_skipped_total",
    "counter",
    "Samples left out: damaged, failed in decoding or the transform, or dropped to keep ranks even.",
    {"reason": ("corrupt", "transform", "uneven")},
)
SKIPPED_A_SAMPLE = "Skipped a sample."  # the log line for each bad one, from which the report lists them
SAMPLES_REPEATED = Metric(
    "shardscope_samples_repeated_total",
    "counter",
    "Samples given again: to keep ranks even, to stand in for a skipped one, or to fill a mix.",
    {"reason": ("uneven", "replacement", "mix")},
)
SAMPLES_FILTERED = Metric("shardscope_samples_filtered_total", "counter", "Samples that a filter rejected.")
PIPELINE_SECONDS = Metric(
    "shardscope_pipeline_seconds_total",
    "counter",
    "Time in each named stage, without the stages before it. It is part of the `transform` time.",
    {"name": ()},
)
PIPELINE_ITEMS = Metric(
    "shardscope_pipeline_items_total",
    "counter",
    "Items that went into each named stage, and that came out.",
    {"name": (), "direction": ("in", "out")},
)
PACKED_TOKENS = Metric(
    "shardscope_packed_tokens_total", "counter", "Tokens in packed sequences.", {"kind": ("real", "padding")}
)
DOCUMENTS_CUT = Metric(
    "shardscope_documents_cut_total", "counter", "Documents that packing cut to fit a sequence."
)
SOURCE_LAPS = Metric(
    "shardscope_source_laps_total",
    "counter",
    "Laps that a source of an endless mix has finished. Each rank counts its part, so sum over the ranks.",
)
_MIXING_LIMITS = {"limit": ("index", "shuffle_bytes", "pieces", "stage")}
BATCH_PARTS = Metric(
    "shardscope_batch_parts_total",
    "counter",
    "Of 128 equal parts of a shuffled dataset as it is stored, those that a batch drew on, summed over the "
    "batches that were measured. `limit` is what kept it from drawing on more.",
    _MIXING_LIMITS,
)
PERMUTED_PARTS = Metric(
    "shardscope_permuted_parts_total",
    "counter",
    "The parts that the same batches would have drawn on under a true permutation.",
    _MIXING_LIMITS,
)
WORKER_RESTARTS = Metric(
    "shardscope_worker_restarts_total",
    "counter",
    "Workers that died and were replaced, by whether a signal killed them or they exited.",
    {"reason": ("signal", "exit")},
)
STAGE_SECONDS = Metric(
    "shardscope_stage_seconds_total",
    "counter",
    "Time that the loading processes spent in, or blocked on, each stage.",
    {"stage": ("storage", "credentials", "parse", "transform", "collate", "startup", "device_decode")},
)


class Activity(NamedTuple):
    """Something that is timed under its own name."""

    stage: str
    cause: str  # of waiting for it, unless one object or sample stands out
    words: str


ACTIVITIES = {
    "lookup": Activity("storage", "connecting", "name look-ups (DNS)"),
    "connect": Activity("storage", "connecting", "opening connections"),
    "first_byte": Activity("storage", "bandwidth", "the store's first byte"),
    "body": Activity("storage", "bandwidth", "the transfer from the store"),
    "throttled": Activity("storage", "throttled", "requests that the store throttled"),
    "retry": Activity("storage", "retries", "retries of failed requests"),
    "backoff": Activity("storage", "retries", "the pauses before retries"),
    "storage": Activity("storage", "bandwidth", "storage"),
    "credentials": Activity("credentials", "credentials", "credentials"),
    "cache_disk": Activity("storage", "cache_disk", "the cache's disk"),
    "spill_disk": Activity("parse", "spill_disk", "the disk that the shuffle spills to"),
    "hash": Activity("parse", "slow_stage", "checking hashes"),
    "decompress": Activity("parse", "slow_stage", "decompression"),
    "parse": Activity("parse", "slow_stage", "parsing"),
    "transform": Activity("transform", "slow_stage", "the transform"),
    "jpeg_decode": Activity("transform", "slow_stage", "decoding JPEGs on the CPU"),
    "gc": Activity("transform", "slow_stage", "Python's garbage collection in the workers"),
    "collate": Activity("collate", "slow_stage", "collation"),
    "handover": Activity("collate", "slow_stage", "pickling batches to leave their worker"),
    "encode": Activity("collate", "slow_stage", "encoding samples for their shards"),
    "upload": Activity("collate", "slow_stage", "storing shards"),
    "run_queue": Activity("other", "cpu", "waiting for a core"),
    "paused": Activity("other", "cpu", "workers that another program has paused (SIGSTOP)"),
    "receive": Activity("collate", "receiving", "receiving batches in the trainer's process"),
    "device_decode": Activity("device_decode", "device_decode", "decoding JPEGs on the GPU"),
    "decoder_start": Activity("startup", "startup", "starting the GPU's JPEG decoder"),
    "open": Activity("startup", "startup", "building the dataset"),
    "sampler": Activity("startup", "startup", "the sampler at the start of each epoch"),
    "seek": Activity("startup", "startup", "seek() preparing the batches that it skips"),
    "startup": Activity("startup", "startup", "worker start-up"),
    # Of another library's loader, only whether it uses the CPU is known.
    "computing": Activity("transform", "slow_stage", "the loader's untimed code"),
    "blocked": Activity("storage", "bandwidth", "the loader's untimed reads"),
    "other_rank": Activity("other", "other_rank", "another rank"),
    "unknown": Activity("other", "unknown", "something that is not timed"),
}
# What the trainer's process does to a batch between its worker and the trainer.
ON_ARRIVAL = ("receive", "device_decode", "decoder_start")
WORK_SECONDS = Metric(
    "shardscope_work_seconds_total",
    "counter",
    "The loading processes' time in detail: the `activity` that they were in or blocked on, and the `name` "
    "of its stage if it has one.",
    {"activity": tuple(ACTIVITIES), "name": ()},
)
CODE_SECONDS = Metric(
    "shardscope_code_seconds_total",
    "counter",
    "Time in the transform, a named stage or collation: `running` or ready to run, `blocked` while its "
    "process stood idle, or held up by another Python thread (`gil`). Linux only.",
    {"activity": ("transform", "collate"), "name": (), "state": ("running", "blocked", "gil")},
)
TRAINER_WAIT = Metric(
    "shardscope_trainer_wait_seconds", "histogram", "Time the trainer waited for a batch.", buckets=_SECONDS
)
TRAINER_STEP = Metric(
    "shardscope_trainer_step_seconds",
    "histogram",
    "Time from receiving a batch to asking for the next. Loaders that are read together share it.",
    buckets=_SECONDS,
)
TRAINER_WAITING = Metric(
    "shardscope_trainer_current_wait_seconds",
    "gauge",
    "How long the trainer has been waiting for the batch it wants now; 0 while it does anything else.",
)
TRAINER_STEPPING = Metric(
    "shardscope_trainer_current_step_seconds",
    "gauge",
    "How long the trainer has had the batch in hand without asking for the next; 0 while it waits.",
)
DEVICE_IDLE = Metric(
    "shardscope_device_idle_seconds_total",
    "counter",
    "Time that the GPU stood idle for want of a batch; 0 in a job that uses none. Where it rises, every "
    "total of waiting and lost time is this figure, and waiting that the GPU hid counts as the step's.",
)
WAIT_CAUSES = Metric(
    "shardscope_trainer_wait_cause_seconds_total",
    "counter",
    "The trainer's waiting, by the stage of the activity that it was put down to.",
    {"stage": (*STAGE_SECONDS.labels["stage"], "other")},
)
# The words of `diagnose().cause` that time is booked to. `memory` and `trainer` cost no waiting.
CAUSES = (
    *("throttled", "outage", "retries", "slow_object", "connecting", "bandwidth", "credentials"),
    *("cache_disk", "spill_disk", "filter", "slow_stage", "slow_sample", "hang", "cpu", "worker_died"),
    *("shared_memory", "receiving", "device_decode", "other_rank", "startup", "unknown"),
)
STORE_CAUSES = ("throttled", "outage", "retries", "slow_object", "connecting", "bandwidth")
TRAINER_LOST = Metric(
    "shardscope_trainer_lost_seconds_total",
    "counter",
    "Time that this rank lost to waiting for batches, by cause. It is booked as it passes.",
    {"cause": CAUSES},
)
LOST_PARTS = Metric(
    "shardscope_trainer_lost_part_seconds_total",
    "counter",
    "The same lost time in detail: the `activity` that took it, the `name` of its stage if it has one, and "
    "the dataset that was its `source`.",
    {"cause": CAUSES, "activity": tuple(ACTIVITIES), "name": (), "source": ()},
)
JOB_WAIT = Metric(
    "shardscope_job_wait_seconds_total",
    "counter",
    "The job's lost time: the longest wait of any rank, summed over optimizer steps. From rank 0 only, "
    "and with several ranks only if they have a process group.",
    {"cause": tuple(cause for cause in CAUSES if cause != "other_rank")},
    per_dataset=False,
)
INFO = Metric(
    "shardscope_info",
    "gauge",
    "Always 1. `attempt` counts the launcher's restarts, and `device` is empty until the job uses a GPU.",
    dict.fromkeys(("host", "local_rank", "world_size", "device", "version", "attempt"), ()),
    per_dataset=False,
)
WORKERS = Metric("shardscope_workers", "gauge", "The loader's live worker processes.")
WORKER_CPU = Metric("shardscope_worker_cpu_seconds_total", "counter", "CPU time of the workers.")
WORKER_QUEUED = Metric(
    "shardscope_worker_run_queue_seconds_total",
    "counter",
    "Time that the workers could have run but had no core. Linux only.",
)
WORKER_MEMORY = Metric("shardscope_worker_memory_bytes", "gauge", "Resident memory of the workers together.")
MEMORY_GROWTH = Metric(
    "shardscope_worker_memory_growth_bytes_per_second",
    "gauge",
    "Steady growth of the workers' memory that their buffers do not explain; 0 without a leak.",
)
MEMORY_AVAILABLE = Metric(
    "shardscope_memory_available_bytes",
    "gauge",
    "Memory left before the host or the cgroup runs out.",
    per_dataset=False,
    combine=min,
)
CORES = Metric(
    "shardscope_cores",
    "gauge",
    "The cores that this rank can have, by its affinity, its cgroup's quota and the other ranks on its host.",
    per_dataset=False,
    combine=min,
)
BATCHES_READY = Metric("shardscope_batches_ready", "gauge", "Batches that wait for the trainer.")
SHARED_MEMORY_MISSES = Metric(
    "shardscope_shared_memory_misses_total",
    "counter",
    "Batches that found no room in shared memory, and left their worker by a slower way.",
)
WATCHED_WAIT = Metric(
    "shardscope_watched_wait_seconds_total",
    "counter",
    "Waiting for a loader under `watch()`: for new workers' first batch, or while it used the CPU or not.",
    {"state": ("starting", "computing", "blocked")},
)
CACHE_LOOKUPS = Metric(
    "shardscope_cache_lookups_total", "counter", "Cache lookups.", {"outcome": ("hit", "miss", "corrupt")}
)
CACHE_BYTES = Metric("shardscope_cache_bytes", "gauge", "Size of the cache folder.", per_dataset=False)
CACHE_EVICTIONS = Metric(
    "shardscope_cache_evictions_total", "counter", "Entries evicted from the cache.", per_dataset=False
)
LEASES = Metric(
    "shardscope_leases_total",
    "counter",
    "Passes over a lease, by how they ended.",
    {"outcome": ("completed", "stopped", "expired")},
)
OBJECT_BYTES = Metric(
    "shardscope_object_bytes_total",
    "counter",
    "Bytes of object trees pushed, found in the store already, or pulled.",
    {"transfer": ("pushed", "reused", "pulled")},
    per_dataset=False,
)
OBJECT_TREES = Metric(
    "shardscope_object_trees_total",
    "counter",
    "Object trees pushed or pulled.",
    {"direction": ("push", "pull"), "outcome": ("ok", "failed", "cancelled")},
    per_dataset=False,
)
TELEMETRY_DROPPED = Metric(
    "shardscope_telemetry_dropped_total",
    "counter",
    "Spans, metric exports and log lines that were lost to a full queue or a failing output.",
    {"signal": ("spans", "metrics", "logs")},
    per_dataset=False,
)

_APPLICATION = "the application's current span, if any"

EPOCH = SpanKind(
    "shardscope.epoch", "A pass over a loader.", _APPLICATION, ("dataset", "epoch", "batches", "outcome")
)
STREAM = SpanKind(
    "shardscope.stream",
    "An object or range read.",
    "none; it links to its epoch",
    ("dataset", "url", "offset", "bytes", "attempts", "outcome"),
    counts=STREAMS,
)
OPERATION = SpanKind(
    "shardscope.operation",
    "A list, head, put or delete.",
    "none",
    ("dataset", "url", "operation", "attempts", "outcome"),
)
RETRY = SpanKind(
    "shardscope.retry",
    "A retry, with its backoff.",
    "its stream or operation; none for a wrong hash, which shows only after the stream has ended",
    ("dataset", "url", "reason", "attempt", "offset", "backoff", "cause"),
    counts=RETRIES,
    level="warning",
)
RECONNECT = SpanKind(
    "shardscope.reconnect",
    "A watchdog reconnect; `rate` is the bytes a second seen.",
    "its stream",
    ("dataset", "url", "reason", "offset", "rate"),
    counts=RECONNECTS,
    level="warning",
)
DUPLICATE = SpanKind(
    "shardscope.duplicate",
    "The race of a late range with its duplicate. The loser's stream is `cancelled`.",
    "none",
    ("dataset", "url", "bytes", "outcome"),
    counts=DUPLICATES,
)
CREDENTIALS_REFRESH = SpanKind(
    "shardscope.credentials.refresh",
    "An attempt to get keys, the first included.",
    "none",
    ("provider", "outcome", "seconds_left"),
    counts=CREDENTIAL_REFRESHES,
    level="info",
)
CACHE_LOOKUP = SpanKind(
    "shardscope.cache.lookup",
    "A cache lookup, with the read if it hits.",
    "none; it links to its epoch",
    ("dataset", "url", "offset", "bytes", "outcome"),
    counts=CACHE_LOOKUPS,
)
LEASE = SpanKind(
    "shardscope.lease",
    "A pass over a lease.",
    "its epoch",
    ("dataset", "lease", "peer", "window", "samples", "outcome"),
    counts=LEASES,
    level="info",
)
WORKER_RESTART = SpanKind(
    "shardscope.worker.restart",
    "A dead worker replaced; `sample` and `url` say what it was working on.",
    "its epoch",
    ("dataset", "reason", "dead_worker", "partition", "signal", "exit_code", "memory_bytes", "sample", "url"),
    counts=WORKER_RESTARTS,
    level="warning",
)
STALL = SpanKind(
    "shardscope.stall",
    "A worker while a batch is overdue; `awaited` marks the one that owes it.",
    "its epoch",
    ("dataset", "awaited", "stage", "sample", "url", "line", "stack"),
)
_TREE = ("url", "object_id", "direction", "objects", "bytes", "outcome")
PUSH = SpanKind("shardscope.objects.push", "A tree pushed.", _APPLICATION, _TREE, OBJECT_TREES, "info")
PULL = SpanKind("shardscope.objects.pull", "A tree pulled.", _APPLICATION, _TREE, OBJECT_TREES, "info")
