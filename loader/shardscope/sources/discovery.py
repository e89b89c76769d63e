"""Settles, once and in the main process, exactly which objects a dataset reads."""

import functools
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from shardscope.cache.cache import CacheAccess
from shardscope.errors import ConfigurationError, NotFoundError, ObjectChangedError
from shardscope.formats import FORMATS
from shardscope.formats.base import Format, FormatOptions, ScannedFormat
from shardscope.formats.headers import Headers
from shardscope.formats.own_index import INDEX_NAME, OwnIndexFormat
from shardscope.plan.manifest import MANIFEST_NAME, Entry, Manifest
from shardscope.sources import listing, naming, notes, tables
from shardscope.sources.detect import detect, holds_empty_index, make_format, shards_of
from shardscope.sources.listing import Selection
from shardscope.sources.notes import Notes
from shardscope.storage import urls
from shardscope.storage.base import ObjectInfo
from shardscope.storage.failures import ABSENT
from shardscope.stream.client import Client
from shardscope.stream.operation import Cancellation
from shardscope.stream.prefetch import Prefetcher
from shardscope.stream.tasks import Task
from shardscope_telemetry.emit import events
from shardscope_telemetry.redact import public_url

# None looks beside the data, False ignores what is there, and a location names one.
ManifestChoice = urls.Location | bool | None

_MOST_FOLDERS = 16
_MANY_REQUESTS = 100
_PREVIEWED_FILES = 16
INDEX_AGAIN = "Run `shardscope index` again."
UNUSED_MANIFESTS = (
    "Only some of the sources have a manifest, so none is used and no hash is checked. "
    "Run `shardscope index` on the others."
)


@dataclass(frozen=True)
class Catalog:
    format: str
    files: list[ObjectInfo]  # with a manifest, one for each of its shards
    manifest: Manifest | None
    added: tuple[str, ...] = ()  # shards that the manifest does not know
    offline: bool = False  # the store was out of reach, so this came from the cache
    indexed: bool = False  # by `shardscope index` or a writer
    companions: list[ObjectInfo] = field(default_factory=list)  # see `Format.companions`
    unopened: list[ObjectInfo] = field(default_factory=list)  # shards that a preview left out


@dataclass(frozen=True)
class _Search:
    client: Client
    options: FormatOptions
    cache: CacheAccess | None
    preview: bool


def discover(
    client: Client,
    locations: list[str],
    manifest: ManifestChoice,
    options: FormatOptions,
    cache: CacheAccess | None = None,
    preview: bool = False,
) -> Catalog:
    """A `preview` leaves out all but the first shards, if each would need a look at its header."""
    apart = listing.select(client, locations)
    apart = [each for each in apart if not holds_empty_index(client, each)] or apart
    with tables.refusing_enclosing(client, [pair for each in apart for pair in each.maybe_table.items()]):
        return _catalog_of_all(_Search(client, options, cache, preview), apart, manifest)


def _catalog_of_all(search: _Search, apart: list[Selection], manifest: ManifestChoice) -> Catalog:
    selections = listing.merged(apart)
    is_loose = search.options.get("format") == "files"  # whose labels are the folders under the common one
    if manifest in (None, True) and not is_loose and len(selections) < len(apart) <= _MOST_FOLDERS:
        # Shards from a few folders may have a manifest in each, rather than one above them all.
        catalogs = [_catalog_of(search, selection, None) for selection in apart]
        if all(catalog.manifest is not None for catalog in catalogs):
            return _joined(catalogs)
    if len(selections) > 1 and not isinstance(manifest, bool | None):
        raise ConfigurationError(
            "manifest= goes with one folder. Index each in place, or blend them with mix()."
        )
    return _joined([_catalog_of(search, selection, manifest) for selection in selections])


def manifest_url(location: urls.Location) -> str:
    """A manifest may be named by its folder, or by its file."""
    url = urls.normalize(location)
    is_folder = public_url(url).endswith("/") or (urls.abilities(url).is_local and os.path.isdir(url))
    return urls.join(url, MANIFEST_NAME) if is_folder else url


def _catalog_of(search: _Search, selection: Selection, choice: ManifestChoice) -> Catalog:
    client, chosen = search.client, search.options.get("format")
    stored = _stored_manifest(client, selection, choice)
    if (
        isinstance(stored, Manifest)
        and chosen in (None, stored.format)
        and (catalog := _with_manifest(selection, stored))
    ):
        return catalog
    known = stored if isinstance(stored, Notes) else Notes(selection.root)
    uncovered = NotFoundError(
        f"No manifest covers {public_url(selection.root)}. Make one with `shardscope index`."
    )
    if choice not in (None, False) and not known.is_stored:
        raise uncovered
    if search.cache:
        known.read_cache(client, search.cache)
    if not selection.files and INDEX_NAME not in known.names():  # a web server, which cannot list them
        selection.files = [ObjectInfo(urls.join(selection.root, name)) for name in known.names()]
    name, shards, index = detect(client, selection, chosen, known)
    format = make_format(name, search.options)
    if isinstance(format, ScannedFormat):
        if choice not in (None, False):
            raise uncovered
        return Catalog(name, shards, None)
    unopened: list[ObjectInfo] = []
    if search.preview and not (
        format.file_a_sample or isinstance(format, OwnIndexFormat) or known.knows(shards[0])
    ):
        shards, unopened = shards[:_PREVIEWED_FILES], shards[_PREVIEWED_FILES:]
    headers = Headers(client, selection.root, known, selection.beside)
    catalog = counted(format, headers, shards, index)
    if search.cache:
        known.write_cache(
            client,
            search.cache,
            name,
            selection.files if selection.whole_folder and selection.files else None,
        )
    if not search.preview:
        _say_what_index_would_save(headers, known)
    return replace(catalog, indexed=known.is_stored and not headers.requests, unopened=unopened)


def counted(format: Format, headers: Headers, shards: list[ObjectInfo], index: bytes | None) -> Catalog:
    """Of a format whose counts are in the files themselves."""
    client, root, shards = headers.client, headers.folder, described(headers.client, shards)
    own = Manifest(format.name, _named_apart(root, shards, format.own_entries(headers, shards, index)))
    files = _located(root, own, shards, "Restore it, or write the dataset again.")
    return Catalog(format.name, described(client, files), own, companions=sorted(headers.companions))


def _say_what_index_would_save(headers: Headers, known: Notes) -> None:
    if headers.requests and known.is_stored:
        message = (
            f"Files were added, changed or copied after the manifest was made, "
            f"so their headers are read at each start. {INDEX_AGAIN}"
        )
    elif headers.requests >= _MANY_REQUESTS:
        message = (
            "Every rank reads the header or footer of every file when it starts. Run `shardscope index` "
            "once, and one request takes the place of these."
        )
    else:
        return
    events.note("warning", message, url=headers.folder, requests=headers.requests)


def _named_apart(root: str, files: list[ObjectInfo], entries: Iterable[Entry]) -> Iterator[Entry]:
    """A format names entries by path alone, in the files' order. This adds the tags of their queries."""
    tagged: defaultdict[tuple[str, int | None], deque[str]] = defaultdict(deque)
    if any(naming.query_tag(file.url) for file in files):
        for name, file in naming.by_name(root, files).items():
            tagged[urls.relative(root, file.url), file.size].append(name)
    for shard, microshards in entries:
        names = tagged.get((shard.name, shard.size))
        yield replace(shard, name=names.popleft()) if names else shard, microshards


def _stored_manifest(client: Client, selection: Selection, choice: ManifestChoice) -> Manifest | Notes | None:
    if choice is False:
        return None
    url = (
        urls.join(selection.root, MANIFEST_NAME) if isinstance(choice, bool | None) else manifest_url(choice)
    )
    if choice is None and selection.whole_folder and selection.files:
        if not any(file.url == url for file in selection.files):
            return None
    elif choice is None and any(public_url(each) != each for each in selection.named):
        return None  # a URL signed for one object is no good for its neighbour
    data = client.read_whole(url, absent=ABSENT if selection.named else (NotFoundError,))
    if data is not None and notes.holds_notes(data):
        return Notes(selection.root, notes.parse(data, public_url(url)))
    return None if data is None else Manifest.loads(data, public_url(url))


def _with_manifest(selection: Selection, manifest: Manifest) -> Catalog | None:
    """None if the manifest knows none of the selected shards."""
    if manifest.format not in FORMATS:
        raise ConfigurationError(
            f"The manifest is for {manifest.format!r} data. Upgrade shardscope to read it."
        )
    known = {shard.name for shard in manifest.shards}
    selected = naming.by_name(selection.root, selection.files, known)
    shards = set(shards_of(selection, manifest.format))
    present = {name: file for name, file in selected.items() if file in shards}
    added = [name for name in present if name not in known]
    if not selection.whole_folder:
        chosen = [name for name in selected if name in known]
        if not chosen:
            return None
        if unknown := [name for name in added if present[name].url in selection.named]:
            raise ObjectChangedError(
                f"{unknown[0]!r} is not in the manifest. {INDEX_AGAIN} Or pass manifest=False."
            )
        if chosen != [shard.name for shard in manifest.shards]:
            entries = {entry[0].name: entry for entry in manifest.entries()}
            manifest = Manifest(manifest.format, (entries[name] for name in chosen))
    if added:
        events.note(
            "warning",
            f"Shards were added after the manifest was made, and will not be read. {INDEX_AGAIN}",
            url=selection.root,
            added=len(added),
            first=added[0],
        )
    return Catalog(
        manifest.format,
        _located(selection.root, manifest, selection.files, INDEX_AGAIN),
        manifest,
        (*added,),
        indexed=True,
    )


def _located(root: str, manifest: Manifest, listed: list[ObjectInfo], advice: str) -> list[ObjectInfo]:
    by_name = naming.by_name(root, listed, {shard.name for shard in manifest.shards})
    files = []
    for shard in manifest.shards:
        url = urls.join(root, shard.name)
        file = by_name.get(shard.name) if listed else ObjectInfo(url)
        if file is None:
            raise NotFoundError(f"{public_url(url)} is in the dataset's index, but does not exist. {advice}")
        if file.size not in (None, shard.size):
            raise ObjectChangedError(
                f"{public_url(url)} has {file.size} bytes, and had {shard.size} when it was indexed. {advice}"
            )
        files.append(file._replace(size=shard.size))
    return files


def described(
    client: Client, files: list[ObjectInfo], within: Cancellation | None = None
) -> list[ObjectInfo]:
    """The files with the sizes and versions that a listing would have given."""
    if all(file.version is not None for file in files):
        return files
    tasks = (
        Task(file.url, 0, functools.partial(client.stat, file.url))
        if file.version is None
        else Task.ready(file)
        for file in files
    )
    with Prefetcher(tasks, 0, 16, client.policy.dataset, within) as results:
        return list(results)


def _joined(catalogs: list[Catalog]) -> Catalog:
    if len(formats := {catalog.format for catalog in catalogs}) > 1:
        raise ConfigurationError(
            f"The sources hold {' and '.join(sorted(formats))} data. Make a dataset of each and mix() them."
        )
    if len(catalogs) == 1:
        return catalogs[0]
    files = naming.once_each(file for catalog in catalogs for file in catalog.files)
    manifests = [catalog.manifest for catalog in catalogs if catalog.manifest is not None]
    if len(manifests) < len(catalogs):
        if manifests:
            events.note("warning", UNUSED_MANIFESTS)
        return Catalog(catalogs[0].format, files, None)
    if FORMATS[catalogs[0].format].file_a_sample:
        raise ConfigurationError(
            "Loose files get their keys and labels from one folder. Name the folder above these, or make a "
            "dataset of each and mix() them."
        )
    key = naming.same_object_key()
    entries: dict[str, Entry] = {}
    for number, (catalog, manifest) in enumerate(zip(catalogs, manifests, strict=True)):
        for file, (shard, microshards) in zip(catalog.files, manifest.entries(), strict=True):
            entries.setdefault(key(file.url), (replace(shard, name=f"{number}/{shard.name}"), microshards))
    return Catalog(
        catalogs[0].format,
        files,
        Manifest(catalogs[0].format, entries.values()),
        indexed=all(catalog.indexed for catalog in catalogs),
        companions=[file for catalog in catalogs for file in catalog.companions],
        unopened=[file for catalog in catalogs for file in catalog.unopened],
    )
