"""Hosts on one bridge, each with its own network, name and processes. `scripts/two-hosts` gives the room."""

import os
import socket
import subprocess
from pathlib import Path

ADDRESSES = {"monitor": "10.0.0.1", "store": "10.0.0.2", "node-a": "10.0.0.3", "node-b": "10.0.0.4"}
INTERFACE = "eth0"


def _run(*words):
    subprocess.run(" ".join(words).split(), check=True)


def make_bridge(folder):
    """This process becomes the host "monitor"."""
    if os.getpid() != 1 or [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))]:
        raise SystemExit("This changes the network that it runs in. Start it with scripts/two-hosts.")
    (folder / "hosts").write_text(
        "127.0.0.1 localhost\n" + "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
    )
    subprocess.run(["mount", "--bind", folder / "hosts", "/etc/hosts"], check=True)
    _run("ip link set lo up")
    _run("ip link add switch up type bridge")
    _run(f"ip address add {ADDRESSES['monitor']}/24 dev switch")


class Host:
    """Runs one command. When that ends or the host is killed, all of its processes go."""

    def __init__(self, name, command, env, log):
        self.name = name
        boot = f"""
            hostname {name}
            echo ready && read -r _
            ip link set lo up
            ip address add {ADDRESSES[name]}/24 dev {INTERFACE}
            ip link set {INTERFACE} up
            exec "$@" >&2
        """
        apart = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        with Path(log).open("w") as output:
            self.process = subprocess.Popen(
                [*apart, "sh", "-ec", boot, "sh", *map(str, command)],
                env=os.environ | env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
            )
        self.process.stdout.readline()
        _run(f"ip link add {name} up master switch type veth peer name {INTERFACE} netns {self.process.pid}")
        self.process.stdin.write(b"\n")
        self.process.stdin.close()

    def ignore(self, other, ignoring):
        """Drops all that this host would send to the other, without a word to it."""
        change = "add" if ignoring else "delete"
        _run(f"nsenter --net --target {self.process.pid} ip route {change} blackhole {ADDRESSES[other.name]}")

    def kill(self):
        self.process.kill()
        self.process.wait()
