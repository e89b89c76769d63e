from grafana_foundation_sdk.builders.dashboard import Dashboard

from shardscope_dashboards.generator import figures as f
from shardscope_dashboards.generator import measures as m
from shardscope_dashboards.generator import panels as p
from shardscope_dashboards.generator import tables, totals
from shardscope_dashboards.generator import thresholds as t
from shardscope_dashboards.generator.boards.storage import leading_to_slow_streams
from shardscope_dashboards.generator.layout import board
from shardscope_dashboards.generator.queries import IN_RANGE, Recording, first_of, labelled
from shardscope_telemetry import catalogue as c

# The headline is about one run, so that its figures belong together.
_WORST_RUN = f"topk(1, {f.LOST.chosen()})"


def overview() -> Dashboard:
    question = "Is the job losing time to data, and why?"
    rows = {question: [_headlines(), _losses()], "Delivery": _delivery(), "Waits and steps": _waits()}
    return board("Overview", question, rows)


def _described(recording: Recording) -> str:
    """The worst run's lost share, under that recording's labels."""
    return f"{recording.chosen()} * on (run) group_left () {_WORST_RUN}"


def _words(title: str, reading: str, query: str, label: str) -> p.Panel:
    hint = labelled(f"absent({f.DIGITS})", label, "no recording rules")
    return p.words(title, reading, f"{query} or {hint}", label, "no job", p.LOSING)


def _headlines() -> list[p.Panel]:
    joined = f'label_join({_described(f.CULPRIT)}, "who", " on ", "rank", "host")'
    named = f'label_replace({joined}, "who", "rank $1", "who", "(.*?)( on )?")'
    return [
        _words(
            "Run",
            "The run that this line is about: of those chosen, the one that loses most.",
            _WORST_RUN,
            "run",
        ),
        p.stat(
            "Lost time",
            "The share of the last two minutes that the job lost to data: at each step, the longest wait of "
            f"any rank. It is 100% once a wait passes {t.LONG_WAIT} s. `GPU idle` is measured on the device, "
            "`waiting` in the training loop. `at least` is the worst rank's own loss, for ranks without a "
            "process group.",
            p.SHARE,
            _described(f.BASIS),
            p.LOSING,
            caption="basis",
        ),
        _words(
            "Mostly because of",
            f"The cause, in the words of `diagnose().cause`. Under {t.NOTICEABLE_LOSS:.0%} of lost time it "
            "is `none`, unless memory is growing, a worker died or shared memory is full.",
            _described(f.CAUSE),
            "cause",
        ),
        _words(
            "Behind it",
            "The rank and host that hold the others up, if one stands out. Ranks has the next worst.",
            first_of(named, labelled(_WORST_RUN, "who", "no single rank"), per=()),
            "who",
        ),
        p.stat(
            "GPU hours lost",
            "Lost time in the time range, times the world size. A rank counts as one GPU.",
            p.COUNT,
            first_of(f"{m.GPU_HOURS} and {_WORST_RUN}", f"topk(1, {m.GPU_HOURS})", per=()),
        ).decimals(1),
        p.stat(
            "Longest wait now",
            "How long the worst rank has been blocked on the batch it wants now. 0 during a step, an "
            "evaluation or a checkpoint.",
            p.SECONDS,
            f"{f.LONGEST_WAIT.chosen()} and {_WORST_RUN}",
            p.BLOCKED,
        ),
    ]


def _losses() -> list[p.Panel]:
    return [
        p.graph(
            "Lost time over time",
            "The job far above its median rank means a straggler, or ranks that stall in turn: open Ranks. "
            "GPU use needs DCGM's exporter; if it is low and no time is lost, data is not the reason.",
            p.SHARE,
            {
                "{{run}}": totals.smoothed(f.LOST.chosen()),
                "{{run}} median rank": m.MEDIAN_RANK_LOST,
                "{{run}} GPU use": f.GPU_USE.chosen(),
            },
        ),
        p.graph(
            "Lost time by cause",
            "Mend the thickest band. With several runs chosen, each cause shows its worst.",
            p.SHARE,
            {"{{cause}}": f"max by (cause) ({totals.smoothed(f.CAUSES.chosen())})"},
            stacked=True,
        ).max(1),
        p.breakdown(
            "Ranks waiting, by cause",
            "How many of the chosen ranks are waiting, on average. For one rank, that is its lost share.",
            c.TRAINER_LOST,
            p.COUNT,
        ),
    ]


def _delivery() -> list[list[p.Panel]]:
    return [
        [
            p.stat("Samples", "Samples yielded in the time range.", p.COUNT, IN_RANGE.count(c.SAMPLES)),
            p.stat(
                "Read from the store",
                "Bytes fetched in the time range, without cache hits.",
                p.BYTES,
                IN_RANGE.increase(c.READ_BYTES, source="store"),
            ),
            p.stat(
                "Retries",
                "Faults ridden out in the time range. They cost time, not data; Storage has the reasons.",
                p.COUNT,
                IN_RANGE.count(c.RETRIES, reason=m.FAULT_RETRIES),
            ),
            p.stat(
                "Watchdog reconnects",
                "Slow or stalled connections replaced in the time range. A few are normal.",
                p.COUNT,
                IN_RANGE.count(c.RECONNECTS),
            ),
            p.stat(
                "Failed streams",
                "Reads that ended in an error in the time range. Should be 0.",
                p.COUNT,
                IN_RANGE.count(c.STREAMS, outcome="failed"),
                p.ANY_IS_BAD,
            ),
            p.stat(
                "Bad samples skipped",
                "Samples left out in the time range because of damage or a failing transform. Should be 0.",
                p.COUNT,
                IN_RANGE.count(c.SAMPLES_SKIPPED, reason=m.BAD_SKIPS),
                p.ANY_IS_NOTABLE,
            ),
        ],
        [
            p.graph(
                "Samples and batches",
                "All ranks together. A dip with no waiting above is the trainer's own pause.",
                p.PER_SECOND,
                {"samples": totals.rate(c.SAMPLES), "batches": totals.rate(c.BATCHES)},
            ),
            p.breakdown(
                "Samples skipped",
                "`uneven` keeps ranks in step and is normal. The others are lost data.",
                c.SAMPLES_SKIPPED,
            ),
            p.breakdown(
                "Samples repeated",
                "Samples given again. Much `mix` means that a small dataset is seen many times an epoch.",
                c.SAMPLES_REPEATED,
            ),
        ],
    ]


def _waits() -> list[list[p.Panel]]:
    return [
        [
            leading_to_slow_streams(
                p.percentiles(
                    "Wait for a batch",
                    "A high p99 over a low p50 means hiccups, which more prefetching hides. A high p50 means "
                    "too little throughput.",
                    p.SECONDS,
                    c.TRAINER_WAIT,
                )
            ),
            p.percentiles(
                "Training step",
                "From receiving a batch to asking for the next: the time the loader has to make one.",
                p.SECONDS,
                c.TRAINER_STEP,
            ),
            p.graph(
                "GPUs idle for want of a batch",
                "Measured on each device, so 0 for jobs that use none. It leaves out the time that a GPU "
                "then waits for other ranks.",
                p.COUNT,
                {"GPUs": totals.rate(c.DEVICE_IDLE)},
            ),
        ],
        [
            p.breakdown(
                "Ranks waiting, by stage",
                "What the awaited worker was doing meanwhile. Pipeline has each stage's cost.",
                c.WAIT_CAUSES,
                p.COUNT,
            ),
            p.breakdown(
                "Ranks waiting on other loaders",
                "Only for loaders under `watch()`. `computing` wants more CPU; `blocked` wants faster I/O.",
                c.WATCHED_WAIT,
                p.COUNT,
            ),
            p.breakdown(
                "Telemetry dropped",
                "Above 0, traces, logs or these dashboards have gaps. Training is not affected.",
                c.TELEMETRY_DROPPED,
            ),
        ],
        [
            tables.spans(
                "Overdue batches",
                "The worker that owed a batch, with its sample and the line of code that it was in.",
                c.STALL,
                "span.awaited = true",
            )
        ],
    ]
