"""Azurite and an emulator of Google Cloud Storage, on loopback."""

import contextlib
import socket
import subprocess
import sys

from tests.support.processes import free_port, service, tool, wait_until

AZURE_ACCOUNT = "testaccount"
AZURE_KEY = "YW4gYWNjb3VudCBrZXkgZm9yIHRlc3Rz"


@contextlib.contextmanager
def azurite(folder):
    """Yields the account's endpoint."""
    port = free_port()
    command = [tool("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", port, "--silent"]
    command += ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck"]
    with _listening(command, {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"}, port, folder):
        yield f"http://127.0.0.1:{port}/{AZURE_ACCOUNT}"


@contextlib.contextmanager
def gcs_emulator(folder):
    """Yields the endpoint. It has one bucket, named "bucket"."""
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host", "127.0.0.1", "--port", port]
    with _listening([*command, "--in-memory", "--quiet", "--default-bucket", "bucket"], {}, port, folder):
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def _listening(command, env, port, folder):
    def accepts():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    log = folder / "output.log"
    with (
        log.open("w") as output,
        service(command, env, cwd=folder, stdout=output, stderr=subprocess.STDOUT) as process,
    ):
        wait_until(lambda: process.poll() is not None or accepts(), timeout=90, interval=0.1)
        assert process.poll() is None, log.read_text()
        yield
