"""Errors, XML, and the pages of listings."""

import contextlib
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from html import escape
from urllib.parse import quote_plus

from shardscope.testing.faults import Faults
from shardscope.testing.folder import Folder, etag

JSON = {"Content-Type": "application/json"}
XML = {"Content-Type": "application/xml"}


class StoreError(Exception):
    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        self.status, self.code, self.message = status, code, message
        self.headers = dict(headers or {})

    def xml(self) -> bytes:
        return document("Error", elements(Code=self.code, Message=self.message))


def elements(**values: object) -> str:
    return "".join(
        f"<{name}>{escape(str(value), quote=False)}</{name}>"
        for name, value in values.items()
        if value is not None
    )


def document(root: str, content: str) -> bytes:
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<{root}>{content}</{root}>'.encode()


def page_of(
    names: Iterable[str], token: str | None, limit: int, faults: Faults
) -> tuple[list[str], str | None]:
    """The names that follow a token, and the token for those after them."""

    def order(name: str) -> tuple[int, str]:
        return zlib.crc32(name.encode()) if faults.unsorted_listing else 0, name

    left, limit = sorted(names, key=order), min(limit, faults.page_size)
    if token:
        last = order(bytes.fromhex(token).decode())
        left = [name for name in left if order(name) > last]
    return left[:limit], left[limit - 1].encode().hex() if 0 < limit < len(left) else None


def stats_of(folder: Folder, bucket: str, keys: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
    for key in keys:
        with contextlib.suppress(FileNotFoundError):  # deleted while we were listing
            yield key, folder.path(bucket, key).stat()


def listing(folder: Folder, bucket: str, query: Mapping[str, str], faults: Faults) -> bytes:
    """One page of ListObjectsV2."""
    prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
    limit = min(int(query.get("max-keys", 1000)), faults.page_size)

    def shown(name: str) -> str:
        return quote_plus(name, safe="/") if query.get("encoding-type") == "url" else name

    is_prefix: dict[str, bool] = {}
    for key in folder.keys(bucket, prefix):
        if key > query.get("start-after", ""):
            cut = key.find(delimiter, len(prefix)) if delimiter else -1
            is_prefix[key if cut < 0 else key[: cut + len(delimiter)]] = cut >= 0
    page, token = page_of(is_prefix, query.get("continuation-token"), limit, faults)

    entries = [f"<CommonPrefixes>{elements(Prefix=shown(n))}</CommonPrefixes>" for n in page if is_prefix[n]]
    for name, stat in stats_of(folder, bucket, (name for name in page if not is_prefix[name])):
        modified = datetime.fromtimestamp(stat.st_mtime, UTC).strftime("%Y-%m-%dT%H:%M:%S.000Z")
        fields = elements(Key=shown(name), LastModified=modified, ETag=etag(stat), Size=stat.st_size)
        entries.append(f"<Contents>{fields}<StorageClass>STANDARD</StorageClass></Contents>")
    head = elements(
        Name=bucket,
        Prefix=shown(prefix),
        Delimiter=shown(delimiter) or None,
        MaxKeys=limit,
        KeyCount=len(entries),
        EncodingType=query.get("encoding-type"),
        IsTruncated=str(token is not None).lower(),
        NextContinuationToken=token,
    )
    return document("ListBucketResult", head + "".join(entries))
