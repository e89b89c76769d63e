"""The cache keeps the last listing and manifest too, so that a job can start while the store is down."""

import dataclasses

from shardscope.cache.cache import CATALOG_PREFIX, CacheAccess
from shardscope.errors import UnavailableError
from shardscope.formats.base import FormatOptions
from shardscope.plan import stable
from shardscope.sources.discovery import Catalog, ManifestChoice, described, discover
from shardscope.storage import urls
from shardscope.stream.client import Client
from shardscope_telemetry.emit import events
from shardscope_telemetry.redact import public_url

_OFFLINE_SECONDS = 3.0


def impatient(client: Client) -> Client:
    """For requests that a job can do without."""
    retry = dataclasses.replace(
        client.policy.retry,
        outage_seconds=_OFFLINE_SECONDS,
        timeout_seconds=_OFFLINE_SECONDS * 3,
    )
    return client.with_retry(retry)


def discover_with_cache(
    client: Client,
    locations: list[str],
    manifest: ManifestChoice,
    options: FormatOptions,
    cache: CacheAccess,
    pinned: str | None,
) -> Catalog:
    """`pinned` is a manifest's id: a cached copy with that id needs no second look."""
    shaping = {name: repr(value) for name, value in options.items() if name != "decode"}
    if namespaces := {name for name in map(client.namespace, locations) if name is not None}:
        shaping["store"] = " ".join(sorted(namespaces))
    key = CATALOG_PREFIX + stable.digest([*map(public_url, locations)], public_url(str(manifest)), shaping)
    stored = bytes(cache.read(key)[0] or b"")
    cache.prepare()
    known = Catalog.loads(stored, locations) if stored and pinned else None
    if known and known.manifest and known.manifest.id == pinned and known.manifest.microshard(0).sha256:
        # The hashes vouch for the bytes, whatever versions the objects have by now.
        return dataclasses.replace(known, files=[file._replace(version=None) for file in known.files])
    asking = impatient(client) if stored else client
    try:
        # What cuts a job off from its store often cuts it off from the issuer of its keys too.
        for refresher in set(map(client.refresher, locations)) if stored else ():
            if refresher and (outage := refresher.outage(_OFFLINE_SECONDS)):
                raise UnavailableError(outage)
        catalog = discover(asking, locations, manifest, options)
        if catalog.manifest is None:
            catalog = dataclasses.replace(catalog, files=described(asking, catalog.files))
    except UnavailableError as error:
        if not stored:
            raise
        events.note("warning", "The store is out of reach, so the cached listing is used.", cause=str(error))
        client.policy.reached.update(map(urls.origin, locations))  # it has answered before: wait for misses
        return Catalog.loads(stored, locations)
    if (fresh := catalog.dumps()) != stored:
        cache.write(key, [fresh], replace=True)
    return catalog
