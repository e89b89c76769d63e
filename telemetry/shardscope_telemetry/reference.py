"""The catalogue as Markdown: `python -m shardscope_telemetry.reference > docs/metrics.md`."""

from shardscope_telemetry.catalogue import METRICS, SPANS, Metric

_PAGE = """\
# Metrics and spans

<!-- Generated from the catalogue: python -m shardscope_telemetry.reference > docs/metrics.md -->

[Telemetry](telemetry.md) says how to get these out of a job.

## Metrics

Names are the same scraped from `/metrics` or pushed over OTLP. Every series has `run` and `rank` and sums the
rank's workers. Counters start at 0, but for those with a `name`, which appear when their stage first runs.
Reads outside any dataset, such as `shardscope.open`, have an empty `dataset`.

| name | type | other labels | meaning |
|---|---|---|---|
{metrics}

## Spans

Every span also has `run`, `rank`, `pid` and, in a DataLoader worker, `worker`. Each gives a log line of the
same name, at the level shown or, if it went wrong, as a warning. Spans of requests have the last answer's
`server`, `status` and `request_id`.

| name | one for each | parent | attributes | counted in | log level |
|---|---|---|---|---|---|
{spans}
"""


def _labels(metric: Metric) -> str:
    listed = [f"`{name}`: {', '.join(values) or 'your text'}" for name, values in metric.labels.items()]
    return "; ".join(["`dataset`"] * metric.per_dataset + listed)


def markdown() -> str:
    metrics = [
        f"| `{each.name}` | {each.kind} | {_labels(each)} | {each.help} |" for each in METRICS.values()
    ]
    spans = [
        f"| `{each.name}` | {each.help} | {each.parent} "
        f"| {', '.join(f'`{name}`' for name in each.attributes)} "
        f"| {f'`{each.counts.name}`' if each.counts else ''} | {each.level} |"
        for each in SPANS.values()
    ]
    return _PAGE.format(metrics="\n".join(metrics), spans="\n".join(spans))


if __name__ == "__main__":
    print(markdown(), end="")
