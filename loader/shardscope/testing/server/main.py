"""Starts the store on a port for each protocol, its issuer and its control port, and ends with its owner."""

import contextlib
import functools
import json
import os
import resource
import shutil
import ssl
import time
from collections.abc import Callable
from pathlib import Path

from shardscope.testing.faults import Faults
from shardscope.testing.folder import Folder
from shardscope.testing.server.azure import Azure
from shardscope.testing.server.exchange import Exchange, Shared
from shardscope.testing.server.gcs import Gcs
from shardscope.testing.server.hub import Downloads, Hub
from shardscope.testing.server.keys import Keys
from shardscope.testing.server.listener import Listener
from shardscope.testing.server.s3 import S3
from shardscope.testing.server.state import State
from shardscope.testing.server.wire import Connection, Request


def main(settings_json: str) -> None:
    settings = json.loads(settings_json)
    with contextlib.suppress(ValueError, OSError):  # macOS starts at 256 open files
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))

    tls = None
    if settings["tls"]:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.num_tickets = 0
        try:
            tls.load_cert_chain(*settings["tls"])
        except OSError as error:
            print(json.dumps({"error": f"tls={settings['tls']} is not a certificate and its key ({error})"}))
            return

    state = State(Faults(**settings["faults"]), settings["seed"])
    keys = Keys(state)
    shared = Shared(Folder(Path(settings["root"])), state, keys)
    protocols: dict[str, type[Exchange]] = {
        "s3": S3,
        "gs": Gcs,
        "az": Azure,
        "hf": Hub,
        "downloads": Downloads,
    }
    stores = {name: Listener(functools.partial(each.serve, shared), tls) for name, each in protocols.items()}
    endpoints = {
        name: f"{'https' if tls else 'http'}://127.0.0.1:{each.port}" for name, each in stores.items()
    }
    state.download_host = endpoints["downloads"]

    def outage(down: bool) -> None:
        for store in stores.values():
            (store.stop if down else store.start)()

    def counts() -> dict[str, int]:
        return state.counts() | {
            "connections": sum(store.accepted for store in stores.values()),
            "open_connections": sum(len(store.open) for store in stores.values()),
        }

    commands: dict[str, Callable[..., object]] = {
        "set_faults": lambda faults: state.set_faults(Faults(**faults)),
        "script": state.script,
        "outage": outage,
        "revoke_keys": keys.revoke,
        "counts": counts,
        "requests": lambda: [vars(entry) for entry in state.log.copy()],
    }

    def control(connection: Connection, request: Request) -> None:
        result = commands[request.path[1:]](**json.loads(b"".join(connection.body(request))))
        connection.respond(200, json.dumps(result).encode())

    ports = {
        "endpoints": endpoints,
        "issuer_port": Listener(keys.serve).port,
        "control_port": Listener(control).port,
    }
    print(json.dumps(ports), flush=True)

    # Polled, because the owner's forked children would hold a pipe open after its death.
    while os.getppid() == settings["owner"]:
        time.sleep(0.2)
    if settings["temporary"]:
        shutil.rmtree(settings["root"], ignore_errors=True)
