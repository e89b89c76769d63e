"""The Hugging Face hub, and the separate host that its signed URLs lead to."""

import json
import math
import os
import re
import time
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, ClassVar
from urllib.parse import parse_qsl, quote, urlencode

from shardscope.testing.repositories import File, Repositories
from shardscope.testing.server.documents import JSON, XML, StoreError, page_of
from shardscope.testing.server.exchange import Exchange, Subject, not_implemented
from shardscope.testing.server.keys import Verdict
from shardscope.testing.server.state import Scripted

_API = re.compile(
    r"/api/(?:models/)?(?P<repository>(?:datasets/)?+[^/]+/[^/]+)"
    r"(?:/(?P<action>tree|revision|paths-info)/(?P<revision>[^/]+)(?:/(?P<path>.*))?)?",
    re.S,
)
_RESOLVE = re.compile(
    r"/(?P<repository>(?:datasets/)?+[^/]+/[^/]+)/(?P<action>resolve)/(?P<revision>[^/]+)/(?P<path>.*)", re.S
)


class Hub(Exchange):
    errors: ClassVar = {
        "unsigned": (401, "GatedRepo"),
        "expired": (401, ""),
        "unknown": (401, ""),
        "throttled": (429, ""),
    }
    scripted_codes: ClassVar = {403: "GatedRepo"}

    def understand(self) -> Subject:
        match = _API.fullmatch(self.request.path) or _RESOLVE.fullmatch(self.request.path)
        parts = match.groupdict("") if match else {}
        self.repository, self.action = parts.get("repository", ""), parts.get("action", "")
        self.revision, self.path = parts.get("revision") or "main", parts.get("path", "")
        root = f"hf://{self.repository}/"
        if self.action == "tree":
            return Subject("LIST", root, self.bearer(), self.path and f"{self.path}/")
        return Subject("RESOLVE" if self.action == "resolve" else "HEAD", root + self.path, self.bearer())

    def verdict(self) -> Verdict | None:
        verdict = super().verdict()
        # Anyone may list a gated repository.
        return None if verdict is Verdict.unsigned and self.operation != "RESOLVE" else verdict

    def check_terms(self) -> None:
        if wait := self.state.over_quota(self.operation == "RESOLVE"):
            self.state.struck(self.entry, "throttle")
            quota = "resolvers" if self.operation == "RESOLVE" else "api"
            raise self.error(
                "throttled", "Too many requests.", {"RateLimit": f'"{quota}";r=0;t={math.ceil(wait)}'}
            )

    def perform(self, scripted: Scripted) -> None:
        if not self.repository:
            raise not_implemented()
        repositories = Repositories(self.folder)
        if (head := repositories.head(self.repository)) is None:
            raise StoreError(404 if self.bearer() else 401, "RepoNotFound", "There is no such repository.")
        commit = head if self.revision == "main" else self.revision
        if (files := repositories.files(self.repository, commit)) is None:
            raise StoreError(404, "RevisionNotFound", "There is no such revision.")
        if self.action == "resolve":
            self.resolve(commit, files)
        elif self.action == "tree":
            self.tree(_entries(files))
        elif self.action == "paths-info":
            form, entries = parse_qsl(b"".join(self.connection.body(self.request)).decode()), _entries(files)
            self.answer([entries[path] for name, path in form if name == "paths" and path in entries])
        else:
            siblings = [{"rfilename": path} for path in files]
            self.answer(
                {"id": self.repository.removeprefix("datasets/"), "sha": commit, "siblings": siblings}
            )

    def resolve(self, commit: str, files: Mapping[str, File]) -> None:
        if (file := files.get(self.path)) is None:
            raise StoreError(404, "EntryNotFound", "There is no such file.", {"X-Repo-Commit": commit})
        signed = {
            "blob": file.sha256,
            "Expires": time.time() + self.faults.signed_url_lifetime,
            "Signature": f"signed-{os.urandom(8).hex()}",
        } | ({"range": self.entry.range} if self.entry.range else {})
        place = quote(self.subject.url.removeprefix("hf://"))
        headers = {
            "Location": f"{self.state.download_host}/{place}?{urlencode(signed)}",
            "X-Repo-Commit": commit,
            "X-Linked-Etag": f'"{file.sha256}"',
            "X-Linked-Size": file.size,
        }
        self.reply(302, headers=headers)

    def tree(self, entries: Mapping[str, Any]) -> None:
        query, prefix = self.request.query, self.subject.prefix
        is_recursive = query.get("recursive", "").lower() in ("true", "1")
        below = [path for path in entries if path.startswith(prefix)]
        if prefix and not below:
            raise StoreError(404, "EntryNotFound", "There is no such folder.")
        wanted = (path for path in below if is_recursive or "/" not in path[len(prefix) :])
        paths, cursor = page_of(wanted, query.get("cursor"), 1000, self.faults)
        here = f"{self.state.download_host.partition(':')[0]}://{self.request.headers.get('host')}"
        link = f'<{here}{quote(self.request.path)}?{urlencode(query | {"cursor": cursor})}>; rel="next"'
        self.answer([entries[path] for path in paths], {"Link": link} if cursor else {})

    def answer(self, content: object, headers: Mapping[str, str] = {}) -> None:
        self.reply(200, json.dumps(content).encode(), {**JSON, **headers})

    def describe(self, error: StoreError) -> tuple[bytes, Mapping[str, str]]:
        code = {"X-Error-Code": error.code} if error.code else {}
        return json.dumps({"error": error.message}).encode(), JSON | code | {"X-Error-Message": error.message}


class Downloads(Exchange):
    errors: ClassVar = {
        "expired": (403, "AccessDenied"),
        "unknown": (403, "AccessDenied"),
        "throttled": (503, "SlowDown"),
        "missing": (404, "NoSuchKey"),
        "changed": (412, "PreconditionFailed"),
    }

    def understand(self) -> Subject:
        return Subject(self.request.method, f"hf:/{self.request.path}", self.bearer())

    def verdict(self) -> Verdict | None:
        query = self.request.query
        # A URL that was resolved with a Range serves only that range.
        if "Signature" not in query or query.get("range", self.entry.range) != self.entry.range:
            return Verdict.unknown
        return Verdict.expired if time.time() >= float(query.get("Expires", 0)) else None

    def perform(self, scripted: Scripted) -> None:
        self.read(Repositories(self.folder).blob(self.request.query.get("blob", "")), scripted)

    def describe(self, error: StoreError) -> tuple[bytes, Mapping[str, str]]:
        return error.xml(), XML


def _entries(files: Mapping[str, File]) -> dict[str, Any]:
    """Files and folders by path, as the API describes them. Every file counts as a large one, kept in LFS."""
    entries: dict[str, Any] = {}
    for path, (sha256, size) in files.items():
        lfs = {"oid": sha256, "size": size, "pointerSize": 130}
        entries[path] = {"type": "file", "path": path, "size": size, "oid": sha256[:40], "lfs": lfs}
        for folder in map(str, PurePosixPath(path).parents[:-1]):
            entries[folder] = {"type": "directory", "path": folder, "size": 0, "oid": "0" * 40}
    return entries
