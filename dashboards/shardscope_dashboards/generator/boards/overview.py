from grafana_foundation_sdk.builders.dashboard import Dashboard

from shardscope_dashboards.generator import measures as m
from shardscope_dashboards.generator import panels as p
from shardscope_dashboards.generator import thresholds as t
from shardscope_dashboards.generator.layout import board
from shardscope_dashboards.generator.queries import IN_RANGE, NOW, RANK, aggregate, ratio
from shardscope_telemetry import catalogue as c


def overview() -> Dashboard:
    question = "Is training waiting for data, and why?"
    return board(
        "Overview",
        question,
        {
            question: _waiting(),
            "Delivery": _delivery(),
            "Where the time goes": _time(),
            "Named stages and packing": _pipeline(),
        },
    )


def _waiting() -> list[list[p.Panel]]:
    causes = aggregate("avg", NOW.rate(c.WAIT_CAUSES, (*RANK, "stage")), ["stage"])
    firing = 'ALERTS{alertname=~"Shardscope.+", alertstate="firing", run=~"$run", rank=~"$rank"}'
    return [
        [
            p.stat(
                "Waiting for data",
                "The share of the training loop's time spent waiting for a batch, averaged over ranks. "
                f"Under {t.NOTICEABLE_WAIT:.0%}, the loader keeps up.",
                p.SHARE,
                f"avg({m.wait_share()})",
                p.WAITING,
            ).no_value("not training"),
            p.stat(
                "Mostly because of",
                "The stage behind most of the recent waiting. It matters only if the share to the left does.",
                p.SHARE,
                f"topk(1, {causes} > 0)",
                p.WAITING,
                label="stage",
            ).no_value("nothing"),
            p.stat(
                "Longest wait now",
                "How long the worst rank has been blocked on the batch it wants now. 0 during a step, an "
                "evaluation or a checkpoint.",
                p.SECONDS,
                NOW.gauge(c.TRAINER_WAITING),
                p.BLOCKED,
            ),
            p.stat(
                "Alerts firing",
                "How many kinds of alert are firing for these ranks. Alertmanager has the details.",
                p.COUNT,
                f"count(count by (alertname) ({firing})) or vector(0)",
                p.ANY_IS_BAD,
            ),
        ],
        [
            p.graph(
                "Waiting over time",
                "In synchronous training the worst rank sets the pace. If it is far above the average, "
                "open Ranks.",
                p.SHARE,
                {"average rank": f"avg({m.wait_share()})", "worst rank": f"max({m.wait_share()})"},
            ),
            p.graph(
                "Why it waits",
                "The average rank's waiting, by what its workers were doing meanwhile. Mend the thickest "
                "band. A wait is drawn when it ends.",
                p.SHARE,
                {"{{stage}}": causes},
                stacked=True,
            ),
        ],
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
                {"samples": NOW.rate(c.SAMPLES), "batches": NOW.rate(c.BATCHES)},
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
            p.breakdown(
                "Workers restarted",
                "A dead worker is replaced, and no sample is lost. `signal` is often the out-of-memory "
                "killer; the log names the signal and the sample.",
                c.WORKER_RESTARTS,
            ),
        ],
    ]


def _time() -> list[list[p.Panel]]:
    return [
        [
            p.percentiles(
                "Wait for a batch",
                "A high p99 over a low p50 means hiccups, which more prefetching hides. A high p50 means "
                "too little throughput.",
                p.SECONDS,
                c.TRAINER_WAIT,
            ),
            p.percentiles(
                "Training step",
                "From receiving a batch to asking for the next: the time the loader has to make one.",
                p.SECONDS,
                c.TRAINER_STEP,
            ),
        ],
        [
            p.breakdown(
                "Workers in each stage",
                "How many loading processes are in each stage, on average. Work here is harmless while the "
                "trainer does not wait.",
                c.STAGE_SECONDS,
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
            p.breakdown(
                "Time that the job lost",
                "The longest wait of any rank at each step, as a share of the time. Rank 0 reports it.",
                c.JOB_WAIT,
                p.SHARE,
            ),
            p.breakdown(
                "Ranks waiting, by cause", "How many ranks are waiting, on average.", c.TRAINER_LOST, p.COUNT
            ),
            p.graph(
                "Workers and cores",
                "Workers in the run queue want a core and have none.",
                p.COUNT,
                {
                    "ranks": f"count(max by (run, rank) ({NOW.select(c.INFO)}))",
                    "workers on a core": NOW.rate(c.WORKER_CPU),
                    "workers in the run queue": NOW.rate(c.WORKER_QUEUED),
                    "most workers of a rank": NOW.gauge(c.WORKERS),
                    "fewest cores of a rank": NOW.gauge(c.CORES),
                    "most batches ready": NOW.gauge(c.BATCHES_READY),
                    "batches a second without shared memory": NOW.rate(c.SHARED_MEMORY_MISSES),
                },
            ),
            p.graph(
                "Workers' memory",
                "Of the rank that is worst off. Growth above 0 is a leak.",
                "bytes",
                {
                    "used": NOW.gauge(c.WORKER_MEMORY),
                    "available": NOW.gauge(c.MEMORY_AVAILABLE),
                    "growth in an hour": f"3600 * {NOW.gauge(c.MEMORY_GROWTH)}",
                },
            ),
        ],
    ]


def _pipeline() -> list[list[p.Panel]]:
    stage, legend = ("dataset", "name"), "{{name}} ({{dataset}})"
    items_in, items_out = (NOW.rate(c.PIPELINE_ITEMS, stage, direction=way) for way in ("in", "out"))
    return [
        [
            p.stat(
                "Tokens a second",
                "Packed tokens without padding, all ranks together.",
                p.COUNT,
                NOW.rate(c.PACKED_TOKENS, kind="real"),
            ),
            p.stat(
                "Padding",
                "The share of packed tokens in the time range that are padding. Larger blocks lower it.",
                p.SHARE,
                ratio(IN_RANGE.increase(c.PACKED_TOKENS, kind="padding"), IN_RANGE.increase(c.PACKED_TOKENS)),
            ).no_value("no packing"),
            p.stat(
                "Laps",
                "How often the sources of endless mixes were read whole in the time range, all together.",
                p.COUNT,
                IN_RANGE.increase(c.SOURCE_LAPS),
            ),
            p.stat(
                "Documents cut",
                "Documents that packing cut to fit a sequence in the time range.",
                p.COUNT,
                IN_RANGE.count(c.DOCUMENTS_CUT),
            ),
            p.stat(
                "Samples filtered",
                "Samples that a filter rejected in the time range.",
                p.COUNT,
                IN_RANGE.count(c.SAMPLES_FILTERED),
            ),
        ],
        [
            p.graph(
                "Workers in each named stage",
                "How many loading processes are in each stage, on average. If the trainer waits on "
                "`transform`, speed up the thickest band.",
                p.COUNT,
                {legend: NOW.rate(c.PIPELINE_SECONDS, stage)},
                stacked=True,
            ),
            p.graph(
                "Items in and out",
                "What each stage takes and gives, all ranks together.",
                p.PER_SECOND,
                {f"into {legend}": items_in, f"out of {legend}": items_out},
            ),
            p.graph(
                "Share kept",
                "Items out for each item in. For a filter, the share that it keeps.",
                p.SHARE,
                {legend: ratio(items_out, items_in)},
            ),
        ],
    ]
