from grafana_foundation_sdk.builders.dashboard import Dashboard

from shardscope_dashboards.generator import colours, tables, totals
from shardscope_dashboards.generator import figures as f
from shardscope_dashboards.generator import measures as m
from shardscope_dashboards.generator import panels as p
from shardscope_dashboards.generator import thresholds as t
from shardscope_dashboards.generator.layout import board
from shardscope_dashboards.generator.queries import IN_RANGE, NOW, ratio
from shardscope_dashboards.generator.tables import Number
from shardscope_telemetry import catalogue as c
from shardscope_telemetry.mixing import LOW

_CAUSES = (
    "slow_stage",
    "slow_sample",
    "filter",
    "hang",
    "spill_disk",
    "cpu",
    "worker_died",
    "shared_memory",
    "receiving",
    "device_decode",
)


def pipeline() -> Dashboard:
    question = "Where does the workers' time go, and what comes out?"
    rows = {question: [_headlines(), *_stages()], "Workers": _workers(), "Tokens and sources": _tokens()}
    return board("Pipeline", question, rows)


def _headlines() -> list[p.Panel]:
    return [
        p.stat(
            "Lost to the pipeline",
            "The share of the last two minutes lost to stages, samples and workers, in the worst run.",
            p.SHARE,
            m.lost_to(_CAUSES),
            colours.LOSING,
        ),
        p.stat("Workers", "Live worker processes, all ranks together.", p.COUNT, totals.level(c.WORKERS)),
        p.tally(
            "Workers restarted",
            "In the time range. A dead worker is replaced, and no sample is lost. `signal` often means too "
            "little memory.",
            c.WORKER_RESTARTS,
            signal="orange",
            exit="orange",
        ),
        p.stat(
            "Batches without shared memory",
            "In the time range. Above 0, /dev/shm is full and batches leave their workers by a slower way.",
            p.COUNT,
            IN_RANGE.count(c.SHARED_MEMORY_MISSES),
            colours.ANY_IS_NOTABLE,
        ),
    ]


def _stages() -> list[list[p.Panel]]:
    stage, legend = ("dataset", "name"), "{{name}} ({{dataset}})"
    seconds = totals.rate(c.PIPELINE_SECONDS, stage)
    items_in, items_out = (totals.rate(c.PIPELINE_ITEMS, stage, direction=way) for way in ("in", "out"))
    return [
        [
            p.stack(
                "Workers in each stage",
                "How many loading processes are in each activity, on average. Work here is harmless while "
                "the job loses no time.",
                p.COUNT,
                "{{activity}}",
                totals.rate(c.WORK_SECONDS, ("activity",)),
                c.ACTIVITIES,
            ),
            p.stack(
                "Workers in each named stage",
                "The `transform` band, by your own stages. For `slow_stage`, speed up the thickest.",
                p.COUNT,
                legend,
                seconds,
            ),
            p.stack(
                "Your code, running or not",
                "Time in your stages and collation. Cheaper code helps `running`. For `blocked`, look for a "
                "lock, a disk or a server, and for `gil`, another busy Python thread.",
                p.COUNT,
                "{{state}}",
                totals.rate(c.CODE_SECONDS, ("state",)),
            ),
        ],
        [
            p.graph(
                "Time for an item",
                "What each stage spends on one input. A rise at the same input is the data's or the host's.",
                p.SECONDS,
                {legend: ratio(seconds, items_in)},
            ),
            p.graph(
                "Items out",
                "What each stage gives, all ranks together.",
                p.PER_SECOND,
                {legend: items_out},
            ),
            p.graph(
                "Share kept",
                "Items out for each item in. For a filter, the share that it keeps.",
                p.SHARE,
                {legend: ratio(items_out, items_in)},
            ),
        ],
    ]


def _workers() -> list[list[p.Panel]]:
    return [
        [
            p.graph(
                "Batches ready",
                "Batches that wait for the trainer, in loaders with workers. At 0, any hiccup costs time.",
                p.COUNT,
                {
                    "for each worker": ratio(totals.level(c.BATCHES_READY), totals.level(c.WORKERS)),
                    "lowest rank": f"min({NOW.select(c.BATCHES_READY)} and {NOW.select(c.WORKERS)} > 0)",
                },
            ),
            p.graph(
                "Workers and cores",
                "All ranks together. Workers in the run queue lack a core, so more would not help.",
                p.COUNT,
                {
                    "workers": totals.level(c.WORKERS),
                    "cores": totals.level(c.CORES),
                    "on a core": totals.rate(c.WORKER_CPU),
                    "in the run queue": totals.rate(c.WORKER_QUEUED),
                },
            ),
            p.graph(
                "Workers' memory",
                "Of the rank that has most. Growth above 0 is more than buffers explain: a leak.",
                p.BYTES,
                {
                    "used": NOW.gauge(c.WORKER_MEMORY),
                    "growth in a minute": f"60 * {NOW.gauge(c.MEMORY_GROWTH)}",
                },
            ),
        ],
        [
            p.graph(
                "Memory available",
                "On the host or in the cgroup that has least left. At 0, the kernel kills a process.",
                p.BYTES,
                {"least": NOW.gauge(c.MEMORY_AVAILABLE)},
            ),
            p.breakdown(
                "Batches from workers",
                "All ranks together. Arrays are copied, and objects unpickled under the trainer's GIL.",
                c.BATCH_BYTES,
                p.BYTE_RATE,
            ),
            tables.worst_ranks(
                "Memory runs out in",
                "Ranks whose workers leak, by the time until their host or cgroup is full.",
                Number(
                    "Time left", p.SECONDS, f.MEMORY_LEFT.chosen(), {None: "red", t.MEMORY_SECONDS: "orange"}
                ),
                "No rank's workers are leaking",
                lowest=True,
            ),
        ],
        [
            tables.spans(
                "Worker deaths", "How each worker died, with its memory and its sample.", c.WORKER_RESTART
            )
        ],
    ]


def _tokens() -> list[list[p.Panel]]:
    of_source = totals.rate(c.SAMPLES, ("run", "dataset"))
    parts, permuted = (totals.rate(each, ("run", "dataset")) for each in (c.BATCH_PARTS, c.PERMUTED_PARTS))
    of_run = f"({totals.rate(c.SAMPLES, ['run'])} > 0)"
    return [
        [
            p.stat(
                "Tokens a second",
                "Packed tokens without padding, all ranks together.",
                p.COUNT,
                totals.rate(c.PACKED_TOKENS, kind="real"),
            ),
            p.stat(
                "Padding",
                "The share of packed tokens in the time range that are padding. Larger blocks lower it.",
                p.SHARE,
                ratio(IN_RANGE.increase(c.PACKED_TOKENS, kind="padding"), IN_RANGE.increase(c.PACKED_TOKENS)),
            ).no_value("no packing"),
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
            p.breakdown("Packed tokens", "All ranks together. Padding is work for nothing.", c.PACKED_TOKENS),
            p.graph(
                "Each source's share",
                "Of the samples that the run's datasets give, after their own stages. Choose a mix's sources "
                "as the datasets, and this should match their weights.",
                p.SHARE,
                {"{{dataset}} ({{run}})": f"({of_source} > 0) / on (run) group_left () {of_run}"},
            ),
            p.graph(
                "Laps of each source",
                "How often each source of an endless mix has been read whole since the job last started.",
                p.COUNT,
                {"{{dataset}} ({{run}})": f"{totals.level(c.SOURCE_LAPS, ('run', 'dataset'))} > 0"},
            ).no_value("No lap of an endless mix has ended"),
        ],
        [
            p.graph(
                "How well batches are mixed",
                "The parts of the stored data that a batch draws on, as a share of a true permutation's. "
                f"Under {LOW:.0%}, sorted data trains worse, and `diagnose()` names the remedy.",
                p.SHARE,
                {"{{dataset}} ({{run}})": ratio(parts, permuted)},
            ).no_value("No shuffled dataset is larger than its window"),
        ],
    ]
