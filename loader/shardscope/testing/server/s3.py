"""The S3 operations."""

import re
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from shardscope.testing.server.documents import XML, StoreError, document, elements, listing
from shardscope.testing.server.exchange import Exchange, Subject, not_implemented
from shardscope.testing.server.state import Scripted
from shardscope.testing.server.wire import Request

_SIGNED_WITH = re.compile(r"Credential=([^/]*)/|^AWS ([^:]*):")


class S3(Exchange):
    errors: ClassVar = {
        "unsigned": (403, "AccessDenied"),
        "expired": (400, "ExpiredToken"),
        "unknown": (403, "InvalidAccessKeyId"),
        "throttled": (503, "SlowDown"),
        "missing": (404, "NoSuchKey"),
        "changed": (412, "PreconditionFailed"),
    }
    scripted_codes: ClassVar = {
        400: "RequestTimeout",
        401: "Unauthorized",
        403: "AccessDenied",
        404: "NoSuchKey",
        408: "RequestTimeout",
        412: "PreconditionFailed",
        429: "TooManyRequests",
        500: "InternalError",
        503: "ServiceUnavailable",
    }

    def understand(self) -> Subject:
        request = self.request
        self.bucket, _, self.key = request.path[1:].partition("/")
        self.path = self.folder.path(self.bucket, self.key)
        url = f"s3://{self.bucket}/{self.key}"
        if request.method == "GET" and not self.key:
            return Subject("LIST", url, _access_key(request), request.query.get("prefix", ""))
        return Subject(request.method, url, _access_key(request))

    def check_terms(self) -> None:
        if (
            self.faults.requester_pays
            and "x-amz-request-payer" not in self.request.headers | self.request.query
        ):
            raise StoreError(403, "AccessDenied", "The requester must agree to pay.")

    def perform(self, scripted: Scripted) -> None:
        operation, query = self.operation, self.request.query
        if operation == "PUT" and not self.key:
            self.folder.path(self.bucket).mkdir(exist_ok=True)
        if not self.folder.has_bucket(self.bucket):
            raise StoreError(404, "NoSuchBucket", "There is no such bucket.")
        if operation == "LIST" and query.get("list-type") == "2":
            self.reply(200, listing(self.folder, self.bucket, query, self.faults))
        elif operation in ("PUT", "HEAD") and not self.key:
            self.reply(200)
        elif not self.key or "x-amz-copy-source" in self.request.headers:
            raise not_implemented()
        elif "uploads" in query or "uploadId" in query:
            self.multipart()
        elif operation in ("GET", "HEAD"):
            self.read(self.path, scripted)
        elif operation == "PUT":
            self.reply(200, headers={"ETag": self.write(self.path, self.received())})
        elif operation == "DELETE":
            self.folder.delete(self.bucket, self.key)
            self.reply(204)
        else:
            raise not_implemented()

    def multipart(self) -> None:
        query = self.request.query
        if self.operation == "POST" and "uploads" in query:
            upload = uuid.uuid4().hex
            (self.folder.incoming / upload).mkdir()
            fields = elements(Bucket=self.bucket, Key=self.key, UploadId=upload)
            self.reply(200, document("InitiateMultipartUploadResult", fields))
            return
        upload = query.get("uploadId", "")
        parts = self.folder.incoming / upload
        if not upload.isalnum() or not parts.is_dir():
            raise StoreError(404, "NoSuchUpload", "There is no such upload.")
        if self.operation == "PUT":
            part = parts / str(int(query.get("partNumber", "")))
            self.reply(200, headers={"ETag": self.folder.write(part, self.received())})
        elif self.operation == "POST":
            numbers = re.findall(rb"<PartNumber>(\d+)<", b"".join(self.connection.body(self.request)))
            chosen = [parts / number.decode() for number in numbers]
            if not chosen or not all(map(Path.is_file, chosen)):
                raise StoreError(400, "InvalidPart", "A part was never uploaded.")
            fields = elements(
                Bucket=self.bucket, Key=self.key, ETag=self.write(self.path, map(Path.read_bytes, chosen))
            )
            shutil.rmtree(parts, ignore_errors=True)
            self.reply(200, document("CompleteMultipartUploadResult", fields))
        elif self.operation == "DELETE":
            shutil.rmtree(parts, ignore_errors=True)
            self.reply(204)
        else:
            raise not_implemented()

    def describe(self, error: StoreError) -> tuple[bytes, Mapping[str, str]]:
        return error.xml(), XML


def _access_key(request: Request) -> str | None:
    if match := _SIGNED_WITH.search(request.headers.get("authorization", "")):
        return match[1] or match[2]
    return request.query.get("X-Amz-Credential", "").partition("/")[0] or request.query.get("AWSAccessKeyId")
