"""Azure's Blob API, with the S3 buckets as containers. As on Azurite, a path starts with the account."""

import os
from collections.abc import Mapping
from email.utils import formatdate
from typing import ClassVar

from shardscope.testing.folder import etag
from shardscope.testing.server.documents import XML, StoreError, document, elements, page_of, stats_of
from shardscope.testing.server.exchange import Exchange, Subject, not_implemented
from shardscope.testing.server.state import Scripted


class Azure(Exchange):
    errors: ClassVar = {
        "unsigned": (401, "NoAuthenticationInformation"),
        "expired": (401, "InvalidAuthenticationInfo"),
        "unknown": (403, "AuthenticationFailed"),
        "throttled": (503, "ServerBusy"),
        "missing": (404, "BlobNotFound"),
        "changed": (412, "ConditionNotMet"),
    }
    scripted_codes: ClassVar = {
        403: "AuthorizationPermissionMismatch",
        409: "BlobArchived",
        500: "InternalError",
    }

    def understand(self) -> Subject:
        query = self.request.query
        self.container, _, self.name = self.request.path[1:].partition("/")[2].partition("/")
        # A shared key's signature is not checked, so all that it shows is the account.
        signed_by = self.request.headers.get("authorization", "").partition(" ")[2].partition(":")[0]
        operation = "LIST" if query.get("comp") == "list" else self.request.method
        url = f"az://{self.container}/{self.name}"
        return Subject(operation, url, signed_by or query.get("sig"), query.get("prefix", ""))

    def perform(self, scripted: Scripted) -> None:
        if not self.folder.has_bucket(self.container):
            raise StoreError(404, "ContainerNotFound", "There is no such container.")
        path = self.folder.path(self.container, self.name)
        if self.operation == "LIST":
            self.list_blobs()
        elif not self.name or "comp" in self.request.query:
            raise not_implemented()
        elif self.operation in ("GET", "HEAD"):
            self.read(path, scripted)
        elif self.operation == "PUT" and self.request.headers.get("x-ms-blob-type") == "BlockBlob":
            self.reply(201, headers={"ETag": self.write(path, self.received())})
        elif self.operation == "DELETE":
            if not path.is_file():
                raise self.error("missing", "There is no such blob.")
            self.folder.delete(self.container, self.name)
            self.reply(202)
        else:
            raise not_implemented()

    def list_blobs(self) -> None:
        query, keys = self.request.query, self.folder.keys(self.container, self.subject.prefix)
        names, marker = page_of(keys, query.get("marker"), int(query.get("maxresults", 5000)), self.faults)
        blobs = "".join(_blob(name, stat) for name, stat in stats_of(self.folder, self.container, names))
        head = elements(Prefix=query.get("prefix"), MaxResults=query.get("maxresults"))
        content = f"{head}<Blobs>{blobs}</Blobs>{elements(NextMarker=marker or '')}"
        self.reply(200, document("EnumerationResults", content), XML)

    def version_headers(self, stat: os.stat_result) -> Mapping[str, object]:
        return {**super().version_headers(stat), "x-ms-blob-type": "BlockBlob"}

    def describe(self, error: StoreError) -> tuple[bytes, Mapping[str, str]]:
        return error.xml(), XML | {"x-ms-error-code": error.code}


def _blob(name: str, stat: os.stat_result) -> str:
    properties = {
        "Last-Modified": formatdate(stat.st_mtime, usegmt=True),
        "Etag": etag(stat).strip('"'),  # Azure quotes it in headers only
        "Content-Length": stat.st_size,
        "BlobType": "BlockBlob",
    }
    return f"<Blob>{elements(Name=name)}<Properties>{elements(**properties)}</Properties></Blob>"
