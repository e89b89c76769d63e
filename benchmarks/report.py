"""The report of 1,024 ranks and a week, from a generated record: `python -m benchmarks.report`.

Every list in the record is at its limit. The ranks share their span files, which saves 16 GB of disk.
"""

import argparse
import json
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import orjson

from shardscope_telemetry import catalogue, record
from shardscope_telemetry.findings import Ending
from shardscope_telemetry.outputs.history import MAX_POINTS
from shardscope_telemetry.outputs.record import MAX_MB
from shardscope_telemetry.steps import MAX_STEPS
from shardscope_telemetry.troubles import Troubles
from tests.support.browser import NARROW, WIDE, browser

START, WEEK = 1_790_000_000.0, 7 * 86400.0
OUTAGE = START + 3 * 3600, START + 3 * 3600 + 1500
STEP_SECONDS, RATE, WORKERS = 2.0, 20e6, 8
SLOW_RANK, SLOW_SHARE, USUAL_SHARE = 17, 0.12, 0.002


def url_of(draw):
    return f"s3://corpus/web/en/2026-09/part-{draw.randrange(10**6):06}.parquet"


def span(kind, start, seconds, draw, **attributes):
    where = {"dataset": "web", "url": url_of(draw), "worker": draw.randrange(WORKERS), "pid": 1}
    times = {"start": int(start * 1e9), "end": int((start + seconds) * 1e9)}
    ids = {"trace_id": draw.randbytes(16).hex(), "span_id": draw.randbytes(8).hex(), "parent_id": None}
    rest = {"attributes": where | attributes, "error": None, "troubled": kind is catalogue.RETRY}
    return {"name": kind.name, **ids, **times, **rest}


def troubles_of(draw):
    """An early outage, and a reset every half hour or so."""
    troubles = Troubles()
    for start in range(int(OUTAGE[0]), int(OUTAGE[1]), 20):
        troubles.take(span(catalogue.RETRY, start, 20, draw, reason="unreachable", cause="No route to host"))
    for _ in range(300):
        start = START + draw.random() * WEEK
        troubles.take(
            span(catalogue.RETRY, start, 0.1, draw, reason="reset", cause="Connection reset by peer")
        )
    return troubles.all()


def point_at(elapsed, share):
    outage = min(max(START + elapsed - OUTAGE[0], 0), OUTAGE[1] - OUTAGE[0])
    lost = {"outage": outage, "slow_stage": share * (elapsed - outage), "startup": min(elapsed, 20)}
    batches = (elapsed - outage) // STEP_SECONDS
    read, waited = RATE * (elapsed - outage), sum(lost.values())
    return record.Point(START + elapsed, read, 0, 8 * batches, waited, batches, lost, 6e9)


def series_of(last, retries):
    def of(metric, value, **labels):
        return {"name": metric.name, "labels": {"dataset": "web", **labels}, "value": value}

    stages = {"outage": "storage", "slow_stage": "transform", "startup": "startup"}
    for cause, seconds in last.lost.items():
        yield of(catalogue.TRAINER_LOST, seconds, cause=cause)
        yield of(catalogue.WAIT_CAUSES, seconds, stage=stages[cause])
    yield of(catalogue.TRAINER_WAIT, last.waited) | {"count": last.batches}
    yield of(catalogue.TRAINER_STEP, WEEK - last.waited) | {"count": last.batches}
    yield of(catalogue.BATCHES, last.batches)
    yield of(catalogue.SAMPLES, last.samples)
    yield of(catalogue.READ_BYTES, last.store_bytes, source="store")
    yield of(catalogue.STREAMS, last.store_bytes // 8e6, outcome="ok")
    yield of(catalogue.RETRIES, retries, reason="reset")
    yield of(catalogue.PACKED_TOKENS, last.samples * 4080, kind="real")
    yield of(catalogue.PACKED_TOKENS, last.samples * 16, kind="padding")
    yield of(catalogue.SAMPLES_FILTERED, last.samples * 2)
    yield of(catalogue.STAGE_SECONDS, 2.2 * WEEK, stage="transform")
    for name, busy, taken, given in (("is_good", 0.1, 8, 6), ("tokenize", 2, 6, 6), ("pack", 0.1, 6, 1)):
        yield of(catalogue.PIPELINE_SECONDS, busy * WEEK, name=name)
        yield of(catalogue.PIPELINE_ITEMS, taken * last.samples, name=name, direction="in")
        yield of(catalogue.PIPELINE_ITEMS, given * last.samples, name=name, direction="out")


def totals_of(rank, ranks):
    draw, share = random.Random(rank), SLOW_SHARE if rank == SLOW_RANK else USUAL_SHARE
    points = [point_at(WEEK * at / (MAX_POINTS - 1), share) for at in range(MAX_POINTS)]
    done, troubles = int(points[-1].batches), troubles_of(draw)
    each = points[-1].lost["slow_stage"] / (MAX_STEPS - 2)
    losses = [(0, 20.0, "startup"), (5000, OUTAGE[1] - OUTAGE[0], "outage")]
    losses += [(1 + 72 * at, each * draw.uniform(0.9, 1.1), "slow_stage") for at in range(MAX_STEPS - 2)]
    return {
        "format": record.FORMAT,
        "version": record.VERSION,
        "run": "pretraining-70b",
        "rank": rank,
        "host": f"gpu-{rank // 8:03}.cluster.internal",
        "started": START,
        "updated": START + WEEK,
        "finished": True,
        "ending": Ending("finished", START + WEEK)._asdict(),
        "world_size": ranks,
        "gpu_hour_cost": 2.5,
        "steps": [{"done": done, "floor": 0.001, "stride": 1, "losses": losses}],
        "troubles": [each._asdict() for each in troubles],
        "series": list(series_of(points[-1], sum(each.times for each in troubles))),
        "points": [each._asdict() for each in points],
    }


def generate(folder, ranks, span_bytes=MAX_MB * 1e6 * 2 / 3):
    draw, lines, size = random.Random(0), [], 0
    while size < span_bytes:
        start, fine = START + WEEK - 1 - 0.4 * len(lines), {"outcome": "ok", "attempts": 1, "bytes": 8 << 20}
        lines.append(orjson.dumps(span(catalogue.STREAM, start, draw.uniform(0.1, 0.4), draw, **fine)))
        size += len(lines[-1])
    folder.mkdir(exist_ok=True)
    (shared := folder / "spans").write_bytes(b"\n".join(reversed(lines)))
    for rank in range(ranks):
        (own := folder / f"rank-{rank}").mkdir()
        (own / record.TOTALS).write_bytes(orjson.dumps(totals_of(rank, ranks)))
        os.link(shared, own / "spans.jsonl")
    return folder


def load_seconds(tab, page, width):
    """Until the page is laid out and a frame is drawn."""
    tab.open(page, width)
    return (
        tab.value(
            "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
        )
        / 1000
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--keep", type=Path, help="copy the page to this file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = generate(Path(temporary, "record"), options.ranks)
        stored = sum(path.stat().st_size for path in record.find_records(folder))
        began = time.perf_counter()
        command = [sys.executable, "-m", "shardscope", "report", folder, "--json"]
        page = Path(json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["page"])
        seconds, used = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
        peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        with browser(Path(temporary, "profile")) as tab:
            loads = [
                statistics.median(load_seconds(tab, page, width) for _ in range(5))
                for width in (WIDE, NARROW)
            ]
        figures = {
            "ranks": f"{options.ranks:,}",
            "totals.json, in all": f"{stored / 1e6:,.0f} MB",
            "time": f"{seconds:.1f} s",
            "CPU time": f"{used.ru_utime + used.ru_stime:.1f} s",
            "peak memory": f"{peak / 1e6:,.0f} MB",
            "page": f"{page.stat().st_size / 1e3:,.0f} kB",
            "load, wide": f"{loads[0]:.2f} s",
            "load, 390 px": f"{loads[1]:.2f} s",
        }
        for row in (figures, ["---"] * len(figures), figures.values()):
            print(f"| {' | '.join(row)} |")
        if options.keep:
            shutil.copy(page, options.keep)


if __name__ == "__main__":
    main()
