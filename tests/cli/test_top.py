import contextlib
import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.support import free_port, service
from tests.telemetry.jobs import source

TOP = [sys.executable, "-m", "shardscope", "top"]
RANK = """
    wait, step = map(float, sys.argv[1:])
    def batches():
        while True:
            with stages.waiting_for_storage("", "train"):
                time.sleep(wait)
            stream(size=10**6)
            yield
    url = shardscope.observe(0, run="[red]job\\x1b[2J")
    events.set_gauge(catalogue.CREDENTIAL_EXPIRY, time.time() + 3600)
    stream(retries=3)
    print(url, flush=True)
    for _ in trainer.timed_pass(batches(), "train", 0):
        time.sleep(step)
"""


@contextlib.contextmanager
def rank(number, wait, step):
    command = [sys.executable, "-c", source(RANK), wait, step]
    with service(command, {"RANK": number}, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        yield process.stdout.readline().decode().strip()


@pytest.fixture(scope="module")
def urls():
    with rank(0, 0, 0.05) as quick, rank(1, 0.1, 0.01) as slow:
        yield [quick, slow]


def top(*arguments):
    return subprocess.run([*TOP, *map(str, arguments)], capture_output=True, text=True)


def test_top_measures_each_rank_and_names_the_slowest(urls):
    result = json.loads(top(*urls, "--json", "--interval", 1.5).stdout)
    quick, slow = result["ranks"]
    assert result["slowest_rank"] == "1"
    assert (quick["bottleneck"], slow["bottleneck"]) == ("none", "storage")
    assert quick["waiting_share"] < 0.3 and slow["waiting_share"] > 0.6
    assert 0 < slow["MBps"] < 11
    assert slow["retries"] == 3 and 3400 < slow["keys_expire_in_seconds"] < 3600


def test_a_rank_stuck_on_one_batch_shows_as_waiting_and_on_what():
    with rank(0, 600, 0) as url:
        (row,) = json.loads(top(url, "--json", "--interval", 1.1).stdout)["ranks"]
    assert (row["bottleneck"], row["cause"]) == ("storage", "bandwidth")
    assert row["waiting_share"] == 1 and row["current_wait_seconds"] >= 0.3


def test_a_dead_rank_is_shown_beside_live_ones_and_names_stay_text(urls):
    port, dead = urls[0].split(":")[2].split("/")[0], free_port()
    shown = top(port, urls[1], f"127.0.0.1:{dead}", "--once", "--interval", 0.3).stdout
    assert f"{dead}/metrics does not answer" in shown and "Slowest: rank 1" in shown
    assert "[red]job\\x1b[2J" in shown and "\x1b" not in shown


def test_the_live_view_redraws_on_a_terminal_and_leaves_quietly(urls):
    # Started in the background, pytest ignores SIGINT, and so would its children.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    screen, terminal = pty.openpty()
    command = [*TOP, *urls, "--interval", 0.2]
    with service(command, {"TERM": "xterm"}, stdout=terminal, stderr=subprocess.PIPE) as process:
        os.close(terminal)
        drawn = b""
        while drawn.count(b"Slowest") < 2:
            drawn += os.read(screen, 1 << 16)
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):  # read on, or a full terminal would block its last frame
            while os.read(screen, 1 << 16):
                pass
        assert process.wait(30) == 0 and not process.stderr.read()
    os.close(screen)


def test_no_rank_at_all_or_a_bad_address_is_an_error_with_the_fix():
    dead = top(free_port(), "--once")
    assert dead.returncode == 5 and "SHARDSCOPE_PROMETHEUS_PORT" in dead.stderr
    assert top("s3://bucket/train").returncode == top(9464, "--interval", 0).returncode == 2
