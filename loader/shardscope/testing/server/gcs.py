"""Google Cloud Storage's JSON API, over the same buckets as S3. A generation is a time of writing."""

import json
import os
import re
from collections.abc import Mapping
from typing import ClassVar

from shardscope.testing.server.documents import JSON, StoreError, page_of, stats_of
from shardscope.testing.server.exchange import Exchange, Subject, not_implemented
from shardscope.testing.server.state import Scripted

_PATH = re.compile(r"(?:/download|/upload)?/storage/v1/b/([^/]+)/o(?:/(.*))?", re.S)


class Gcs(Exchange):
    errors: ClassVar = {
        "unsigned": (401, "required"),
        "expired": (401, "authError"),
        "unknown": (401, "authError"),
        "throttled": (429, "rateLimitExceeded"),
        "missing": (404, "notFound"),
        "changed": (412, "conditionNotMet"),
    }

    def understand(self) -> Subject:
        method, query = self.request.method, self.request.query
        match = _PATH.fullmatch(self.request.path)
        self.bucket, self.key = (match[1], match[2] or query.get("name", "")) if match else ("", "")
        if method == "GET" and match:
            method = "LIST" if not self.key else "GET" if query.get("alt") == "media" else "HEAD"
        elif method == "POST" and query.get("uploadType") == "media":
            method = "PUT"
        return Subject(method, f"gs://{self.bucket}/{self.key}", self.bearer(), query.get("prefix", ""))

    def check_terms(self) -> None:
        if self.faults.requester_pays and "userProject" not in self.request.query:
            raise StoreError(400, "required", "This is a requester pays bucket, and no project was named.")

    def perform(self, scripted: Scripted) -> None:
        if not self.bucket:
            raise not_implemented()
        if not self.folder.has_bucket(self.bucket):
            raise self.error("missing", "There is no such bucket.")
        path = self.folder.path(self.bucket, self.key)
        if self.operation == "LIST":
            self.list_objects()
        elif self.operation == "GET":
            self.read(path, scripted)
        elif self.operation == "PUT":
            self.write(path, self.received())
            self.reply(200, json.dumps(self.resource(self.key, path.stat())).encode(), JSON)
        elif not path.is_file():
            raise self.error("missing", "There is no such object.")
        elif self.operation == "HEAD":
            self.reply(200, json.dumps(self.resource(self.key, path.stat())).encode(), JSON)
        elif self.operation == "DELETE":
            self.folder.delete(self.bucket, self.key)
            self.reply(204)
        else:
            raise not_implemented()

    def list_objects(self) -> None:
        query, keys = self.request.query, self.folder.keys(self.bucket, self.subject.prefix)
        names, token = page_of(keys, query.get("pageToken"), int(query.get("maxResults", 1000)), self.faults)
        items = [self.resource(name, stat) for name, stat in stats_of(self.folder, self.bucket, names)]
        page = {"kind": "storage#objects", "items": items, "nextPageToken": token}
        self.reply(200, json.dumps({name: value for name, value in page.items() if value}).encode(), JSON)

    def resource(self, name: str, stat: os.stat_result) -> dict[str, str]:
        facts = {"bucket": self.bucket, "name": name, "size": str(stat.st_size)}
        return {"kind": "storage#object", "generation": _generation(stat), **facts}

    def version_headers(self, stat: os.stat_result) -> Mapping[str, object]:
        query, generation = self.request.query, _generation(stat)
        if query.get("generation", generation) != generation:
            raise self.error("missing", "There is no such generation.")
        if query.get("ifGenerationMatch", generation) != generation:
            raise self.error("changed", "The object has another generation.")
        return {"X-Goog-Generation": generation}

    def describe(self, error: StoreError) -> tuple[bytes, Mapping[str, str]]:
        details = {"code": error.status, "message": error.message, "errors": [{"reason": error.code}]}
        return json.dumps({"error": details}).encode(), JSON


def _generation(stat: os.stat_result) -> str:
    return str(stat.st_mtime_ns // 1000)
