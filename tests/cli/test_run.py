import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from shardscope_telemetry import catalogue
from shardscope_telemetry.ledger import by_label
from shardscope_telemetry.record import find_records, read_record
from tests.support import free_port, run_python, service
from tests.support.cli import run_cli
from tests.support.shards import write_shards
from tests.telemetry.jobs import total

JOB = Path(__file__).with_name("unchanged_job.py")
MAIN = "from shardscope.cli import main; main()"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": 1}


def run(*command, record=None, port=None, **options):
    flags = [*(["--record", record] if record else []), *(["--port", port] if port else [])]
    return run_python(MAIN, "run", *flags, "--", sys.executable, *command, **options)


def ranks_in(folder):
    return sorted(map(read_record, find_records(folder)), key=lambda each: each.rank)


def counts(rank, metric):
    return by_label(rank.ledger, metric, "dataset")


def test_batches_and_draws_are_unchanged_under_each_start_method_and_all_are_counted(tmp_path):
    assert run(JOB, "plain", record=tmp_path).stdout == run_python(JOB, "plain").stdout
    (rank,) = ranks_in(tmp_path)
    names = ["Noisy", "Noisy-2", "Noisy-3", "Noisy-4", "Noisy-5"]
    assert counts(rank, catalogue.BATCHES) == dict.fromkeys(names, 6) | {"Brittle": 2}
    assert counts(rank, catalogue.SAMPLES) == dict.fromkeys(names, 24) | {"Brittle": 2}
    assert (rank.ending.outcome, rank.ending.status) == ("finished", 0)


def test_webdataset_and_datasets_are_timed(tmp_path):
    shard = next(Path(write_shards(tmp_path / "data", [12])).glob("*.tar"))
    assert json.loads(run(JOB, "libraries", shard, record=tmp_path / "record").stdout) == [3, 3, 3]
    (rank,) = ranks_in(tmp_path / "record")
    assert counts(rank, catalogue.SAMPLES) == {"WebDataset": 12, "Dataset": 12, "IterableDataset": 12}


@pytest.mark.parametrize("kind", ["hot", "blocked"])
def test_the_verdict_is_printed_and_names_the_hottest_line_of_the_workers(kind):
    line = next(n for n, text in enumerate(JOB.read_text().splitlines(), 1) if f"the {kind} line" in text)
    result = run(JOB, "slow", kind)
    assert result.stdout == "20\n"
    assert "shardscope: The job finished" in result.stderr
    assert f"{JOB}:{line} in __getitem__" in result.stderr


@pytest.mark.parametrize("launcher", ["torchrun", "lightning"])
def test_each_rank_of_a_launcher_has_a_record_and_the_launcher_has_none(launcher, tmp_path):
    port = free_port()
    command = {
        "torchrun": [
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
            "--local-addr=127.0.0.1",
            JOB,
            "accelerated",
        ],
        "lightning": [JOB, "lightning"],
    }[launcher]
    result = run(
        *command,
        record=tmp_path,
        cwd=tmp_path,
        env=LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port},
    )
    found = [(each.rank, each.world_size, counts(each, catalogue.BATCHES)) for each in ranks_in(tmp_path)]
    assert found == [(0, 2, {"Noisy": 3}), (1, 2, {"Noisy": 3})]
    assert "The job finished" in result.stderr


def test_a_loader_that_is_ours_or_watched_and_our_own_requests_count_once(store, tmp_path):
    for shard in Path(write_shards(tmp_path / "data", [8])).glob("*.tar"):
        store.put(f"s3://bucket/{shard.name}", shard.read_bytes())
    code = """
        import shardscope, torch
        def dataset(name):
            return shardscope.StreamingDataset("s3://bucket/", transform=len, name=name)
        list(shardscope.DataLoader(dataset("ours"), 4))
        list(torch.utils.data.DataLoader(dataset("streamed"), 4))
        list(shardscope.watch(torch.utils.data.DataLoader(range(8), 4), "watched"))
        """
    run("-c", textwrap.dedent(code), record=tmp_path / "record")
    (rank,) = ranks_in(tmp_path / "record")
    assert counts(rank, catalogue.BATCHES) == {"ours": 2, "streamed": 2, "watched": 2}
    assert counts(rank, catalogue.SAMPLES) == {"ours": 8, "streamed": 8, "watched": 8}
    assert rank.ledger.total(catalogue.ATTEMPTS) == store.counts().requests


def test_boto3s_requests_retries_and_failed_refreshes_are_in_the_metrics(store):
    store.put("s3://bucket/a", b"x" * 100)
    store.script("s3://bucket/a", "throttle")
    code = """
        import datetime, os, sys, urllib.request
        import boto3, botocore.credentials, botocore.session, torch

        def refresh():
            raise ConnectionError("the issuer is down")

        soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=12)
        keys = map(os.environ.get, ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"))
        session = botocore.session.get_session()
        session._credentials = botocore.credentials.RefreshableCredentials(*keys, soon, refresh, "test")
        client = boto3.Session(botocore_session=session).client("s3")
        client.list_objects_v2(Bucket="bucket")

        def read(_):
            return client.get_object(Bucket="bucket", Key="a")["Body"].read()

        options = dict(collate_fn=read, num_workers=1, multiprocessing_context="fork")
        list(torch.utils.data.DataLoader(range(2), **options))
        import shardscope; shardscope.stats()
        print(urllib.request.urlopen(f"http://127.0.0.1:{sys.argv[1]}/metrics").read().decode())
        """
    port = free_port()
    page = run("-c", textwrap.dedent(code), port, port=port).stdout
    assert total(page, "shardscope_attempts_total") == store.counts().requests == 4
    assert total(page, "shardscope_retries_total", reason="throttled") == 1
    assert total(page, "shardscope_operations_total", operation="get", outcome="retried") == 1
    assert total(page, "shardscope_read_bytes_total") == 200
    assert total(page, "shardscope_credential_refreshes_total", outcome="unavailable") == 4
    assert total(page, "shardscope_credential_refresh_failing") == 1
    assert total(page, "shardscope_credential_expiry_timestamp_seconds") > 0


@pytest.mark.parametrize(
    ("end", "status", "ending"),
    [
        ("os._exit(3)", 3, {"outcome": "failed", "status": 3}),
        ("os._exit(0)", 0, {"outcome": "finished", "status": 0}),
        ("os.kill(os.getpid(), 9)", -9, {"outcome": "killed", "signal": "SIGKILL"}),
    ],
)
def test_the_exit_status_is_the_commands_and_is_in_the_record(end, status, ending, tmp_path):
    code = f"import os, shardscope; list(shardscope.watch(range(3))); {end}"
    assert run("-c", code, record=tmp_path, check=False).returncode == status
    assert ending.items() <= json.loads(run_cli("report", tmp_path, "--json").stdout)["ending"].items()


def test_a_signal_arrives_once_whether_it_is_sent_to_us_or_to_the_whole_group():
    code = """
        import signal
        numbers = [signal.SIGINT, signal.SIGUSR1, signal.SIGTERM]
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        print("ready", flush=True)
        while True:
            print(signal.sigwait(numbers).name, flush=True)
        """
    command = [sys.executable, "-c", MAIN, "run", sys.executable, "-c", textwrap.dedent(code)]
    with service(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        for send, number in [
            (os.killpg, signal.SIGINT),
            (os.kill, signal.SIGUSR1),
            (os.kill, signal.SIGTERM),
        ]:
            send(process.pid, number)
            assert process.stdout.readline() == f"{number.name}\n"
        process.kill()
        assert process.stdout.read() == ""  # which ends only when the command has gone too


def test_an_existing_sitecustomize_runs_and_the_path_is_as_it_was(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mine = True")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])}
    code = "import sys; print(sys.modules['sitecustomize'].mine, sys.path)"
    result = run("-c", code, env=env)
    assert result.stdout == run_python(code, env=env).stdout
    assert "No loader was timed" in result.stderr


def test_a_fault_in_the_timing_loses_no_batch():
    code = """
        import torch
        from shardscope_telemetry.emit import trainer
        batches = iter(torch.utils.data.DataLoader(range(4)))
        seen = [next(batches).item()]
        trainer._Timer.receive = None
        print(seen + [batch.item() for batch in batches])
        """
    result = run("-c", textwrap.dedent(code))
    assert result.stdout == "[0, 1, 2, 3]\n" and "A loader is not timed" in result.stderr


def test_a_python_without_shardscope_runs_the_program_and_says_so():
    code = "import sys; sys.modules['shardscope'] = None; import botocore.session; print('ran')"
    result = run("-c", code)
    assert result.stdout == "ran\n" and "botocore is not timed" in result.stderr


def test_a_command_that_does_not_exist_gives_the_shells_status():
    result = run_python(MAIN, "run", "--", "no-such-program", check=False)
    assert result.returncode == 127 and "Cannot run no-such-program" in result.stderr
