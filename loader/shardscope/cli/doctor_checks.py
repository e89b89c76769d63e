"""The checks behind `shardscope doctor`. They only read, and through the same client as training does."""

import contextlib
import itertools
import logging
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal, cast

from shardscope import errors
from shardscope.credentials import Refresh
from shardscope.credentials.refresher import Refresher
from shardscope.credentials.tokens import Token
from shardscope.pipeline.building import deriving, opening
from shardscope.pipeline.dataset import Splitting
from shardscope.pipeline.spec.definition import BLOCK_BYTES, SHUFFLE_BYTES
from shardscope.plan.manifest import MANIFEST_NAME
from shardscope.sources.finding import listing
from shardscope.sources.finding.detect import detect
from shardscope.sources.finding.discovery import discover
from shardscope.sources.source import DatasetOptions
from shardscope.storage import urls
from shardscope.storage.base import ObjectInfo
from shardscope.stream import tuning
from shardscope.stream.buffers import new_buffer
from shardscope.stream.client import Client
from shardscope.stream.settings import MIB, Options, Retry
from shardscope_telemetry.redact import public_url
from shardscope_telemetry.report.markup import duration, size
from shardscope_telemetry.stats import stats

SLOW_ANSWER_SECONDS = 0.2
SLOW_MBPS = 25.0
SHORT_KEY_LIFE_SECONDS = 600
_MEASURE_SECONDS = 3.0
_RANGE_BYTES = 16 * MIB
_NAMES_TRIED = 100  # of a pattern's

# Someone is watching, so an answer in seconds is worth more than riding out an outage.
_IMPATIENT: Options = {
    "retry": Retry(attempts=5, outage_seconds=15, first_contact_seconds=8, timeout_seconds=10),
    "refresh": Refresh(startup_seconds=8, expired_seconds=8),
    "watchdog": False,
}
_FIXES: dict[type[Exception], str] = {
    errors.CredentialsError: "Use keys that may list and read this data, or --anonymous or --requester-pays.",
    errors.NotFoundError: "Check the spelling of the URL, and --endpoint-url.",
    errors.UnavailableError: "Check --endpoint-url, the network, any proxy, and that the store is up.",
    errors.ObjectChangedError: "Let whatever is writing these objects finish first.",
}


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    fix: str = ""


def examine(location: str, options: Options) -> Iterator[Finding]:
    """Findings as they are made, up to the first check that leaves nothing to go on."""
    url = urls.normalize(location)
    client = Client({**options, **_IMPATIENT})
    logging.getLogger("shardscope").addHandler(logging.NullHandler())  # the findings tell of retries
    before, check = stats(), "credentials"
    try:
        yield _credentials(client.refresher(url))
        check = "listing"
        objects, listed = _listing(client, url)
        yield listed
        if not objects:
            return
        check = "ranges"
        objects = sorted(objects, key=lambda info: -(info.size or 0))
        yield (ranges := _ranges(client, objects[0]))
        check = "latency"
        yield _latency(client, objects)
        check = "throughput"
        yield _throughput(client, objects, ranged=ranges.status == "ok")
        if listed.status == "ok":
            yield from _shuffle(url, options)
    except errors.ShardscopeError as error:
        fix = next((fix for kind, fix in _FIXES.items() if isinstance(error, kind)), "")
        if isinstance(error, errors.CredentialsError) and urls.abilities(url).has_commits:
            fix = ""  # the hub's errors say how to get access, and no flag would help
        yield Finding(check, "fail", str(error), fix)
        return
    if (spent := stats() - before).retries:
        detail = f"{spent.retries} of {spent.attempts} requests failed and were made again."
        yield Finding(
            "reliability", "warn", detail, "Training rides this out, at a cost. Look at the store's load."
        )


def _credentials(refresher: Refresher | None) -> Finding:
    if refresher is None:
        return Finding("credentials", "ok", "None are used.")
    keys = refresher.current()
    if isinstance(keys, Token) and not keys.secret:
        return Finding("credentials", "ok", "Found no token. Public data needs none, but gets lower limits.")
    expiry = keys.expires_at
    if expiry is None:
        return Finding("credentials", "ok", "Found keys, with no stated expiry.")
    left = expiry.timestamp() - time.time()
    detail = f"Found keys, which expire in {duration(max(left, 0))}."
    if left < SHORT_KEY_LIFE_SECONDS:
        fix = "Ask the issuer for longer-lived keys: with these, even a short outage of it stops training."
        return Finding("credentials", "warn", detail, fix)
    return Finding("credentials", "ok", detail)


def _listing(client: Client, url: str) -> tuple[list[ObjectInfo], Finding]:
    began = time.monotonic()
    names = listing.expand(url)
    first, note = names[0], f" (the first of the pattern's {len(names):,})" * (len(names) > 1)
    selection = listing.select(client, [first])[0]
    with ThreadPoolExecutor(client.connections(first)) as threads:  # a missing one raises
        tried = {*names[:: -(-len(names) // _NAMES_TRIED)], names[-1]} - {first}
        list(threads.map(lambda name: listing.select(client, [name]), sorted(tried)))
    # Over HTTP, only its manifest or index says what a folder holds.
    objects = selection.files or discover(client, [first], None, {}).files
    objects = [info for info in objects if info.size != 0]
    if not objects:
        detail = f"There is no object with any bytes at {public_url(first)}."
        return [], Finding("listing", "fail", detail, _FIXES[errors.NotFoundError])
    total = sum(info.size or 0 for info in objects)
    detail = f"{len(objects):,} object{'s' * (len(objects) > 1)}{note}, {size(total)}"
    detail += f", found in {duration(time.monotonic() - began)}."
    if lack := _lack_of_shards(client, selection):
        return objects, Finding("listing", "warn", detail, lack)
    if len(objects) >= 1000 and total / len(objects) < MIB:
        return objects, Finding("listing", "warn", detail, "Pack small files into shards: shardscope pack.")
    return objects, Finding("listing", "ok", detail)


def _lack_of_shards(client: Client, selection: listing.Selection) -> str:
    """Only a warning, since `open()` and object trees read any file."""
    if selection.files and not any(urls.base_name(file.url) == MANIFEST_NAME for file in selection.files):
        try:
            detect(client, selection, None)
        except (errors.NotFoundError, errors.ConfigurationError) as error:
            return str(error)
    return ""


def _ranges(client: Client, info: ObjectInfo) -> Finding:
    start = min(1, (info.size or 2) - 1)
    with contextlib.closing(client.transfer(info, start, start + 1)) as transfer:
        transfer.readinto(new_buffer(1))
    if not transfer.info.ranged:
        detail = "The server ignores Range, so reads are not parallel and a retry starts the object again."
        return Finding("ranges", "warn", detail, "Turn on range requests in the server, proxy or CDN.")
    if transfer.info.version is None:
        detail = "Ranges work, but there is no ETag to tie them to one version, so reads are not parallel."
        return Finding("ranges", "warn", detail, "Have the server send an ETag.")
    return Finding("ranges", "ok", "Ranges work, and are tied to the object's version.")


def _latency(client: Client, objects: list[ObjectInfo]) -> Finding:
    times: list[float] = []
    for info in itertools.islice(itertools.cycle(objects), 7):
        if sum(times) < _MEASURE_SECONDS:
            began = time.monotonic()
            client.read(info, 0, 1)
            times.append(time.monotonic() - began)
    median = statistics.median(times)
    detail = f"{duration(median)} to the first byte (median of {len(times)}; worst {duration(max(times))})."
    if median > SLOW_ANSWER_SECONDS:
        fix = "Train in the bucket's region, or raise ReadAhead(budget_bytes=) to cover the distance."
        return Finding("latency", "warn", detail, fix)
    return Finding("latency", "ok", detail)


def _throughput(client: Client, objects: list[ObjectInfo], ranged: bool) -> Finding:
    if (objects[0].size or _RANGE_BYTES) < MIB:
        return Finding("throughput", "ok", "Not measured: no object is as large as 1 MiB.")
    parts = (
        (info, start)
        for info in itertools.cycle(each for each in objects if (each.size or MIB) >= MIB)
        for start in range(0, (ranged and info.size) or 1, _RANGE_BYTES)
    )
    connections = client.read_ahead.connections or tuning.FEWEST
    one, many = (_rate(client, list(itertools.islice(parts, count))) for count in (1, connections))
    detail = f"{one:,.1f} MB/s on one connection, {many:,.1f} MB/s on {connections}."
    add_up = many > one * connections / 2
    if max(one, many) >= SLOW_MBPS:
        more = "more workers or ReadAhead(connections=)" if add_up else "smaller samples or cache_dir="
        return Finding("throughput", "ok", f"{detail} A job that needs more gains by {more}.")
    if add_up:
        fix = "Each connection is slow, but they add up: use more workers, or set ReadAhead(connections=)."
    else:
        fix = (
            "More connections don't help, so the line is the limit: set cache_dir=, or move nearer the store."
        )
    return Finding("throughput", "warn", detail, fix)


def _shuffle(url: str, options: Options) -> Iterator[Finding]:
    """How well `shuffle=True` would mix it, with no other argument."""
    finding = opening.Finding(url, None, None, None, None, cast(DatasetOptions, options | _IMPATIENT))
    reading = opening.Reading(True, 0, SHUFFLE_BYTES, None, "raise", None, None)
    settings = deriving.pipeline_settings(None, BLOCK_BYTES, None)
    try:
        tree = opening.open_dataset(finding, reading, (None, None), Splitting(), settings).tree
    except errors.ShardscopeError:  # as of token files, which take an argument that only the user knows
        return
    for reach in tree.reaches.values():
        yield Finding(
            "shuffle", "warn" if reach.is_short else "ok", reach.summary, reach.remedy * reach.is_short
        )


def _rate(client: Client, parts: list[tuple[ObjectInfo, int]]) -> float:
    """MB/s with all the parts read at once, for a few seconds at most."""
    began = time.monotonic()

    def read(part: tuple[ObjectInfo, int]) -> int:
        (info, start), total, view = part, 0, new_buffer(MIB // 8)
        with contextlib.closing(client.transfer(info, start, start + _RANGE_BYTES)) as transfer:
            while time.monotonic() - began < _MEASURE_SECONDS and (count := transfer.readinto(view)):
                total += count
        return total

    with ThreadPoolExecutor(len(parts)) as threads:
        return sum(threads.map(read, parts)) / 1e6 / (time.monotonic() - began)
