"""Totals belong to the rank, whatever happens to its workers."""

import socket
import subprocess
import sys

import pytest

from shardscope_telemetry.wire import channel
from tests.support import free_port, run_python, service
from tests.support.collector import Collector
from tests.telemetry.jobs import job, source, told


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_that_live_under_a_second_deliver_every_span_once(method, tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        source(
            """
            def work(worker):
                for number in range(50):
                    stream(f"s3://bucket/{worker}-{number}")

            if __name__ == "__main__":
                multiprocessing.set_forkserver_preload(["shardscope"])
                work("main")  # still queued when the first worker starts
                for worker in range(3):
                    in_child(work, worker, method=sys.argv[1])
            """
        )
    )
    with Collector() as collector:
        result = run_python(script, method, env=collector.env | {"SHARDSCOPE_PROMETHEUS_PORT": free_port()})
    wanted = [f"s3://bucket/{worker}-{number}" for worker in (0, 1, 2, "main") for number in range(50)]
    assert sorted(span.attributes["url"] for span in collector.spans) == sorted(wanted)
    assert len({point.labels["run"] for point in collector.points}) == 1
    assert [line.partition(": http")[0] for line in result.stderr.splitlines()] == [
        "shardscope: The live page of rank 0"
    ]


def test_a_killed_worker_loses_only_what_it_had_not_exported_and_no_total_falls():
    code = """
        url = shardscope.observe(0)
        def work():
            for _ in range(7):
                stream()
            events.set_gauge(catalogue.CREDENTIAL_EXPIRY, 5.0)
            time.sleep(60)
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        until(lambda: "expiry" in page(url))  # the timer's export, since a scrape asks no worker
        worker.kill()
        worker.join()
        tell([shardscope.stats().streams, "expiry" in page(url)])
        """
    assert told(job(code)) == [7, False]


def test_a_persistent_worker_is_heard_before_exit_terminates_it():
    code = """
        shardscope.observe()
        recorded = multiprocessing.Event()
        def work():
            stream()
            recorded.set()
            time.sleep(60)
        multiprocessing.get_context("fork").Process(target=work, daemon=True).start()
        recorded.wait()
        """
    assert "shardscope.stream" in job(code, env={"SHARDSCOPE_LOG_LEVEL": "debug"}).stderr


def test_a_stopped_worker_does_not_hang_stats_and_is_heard_when_it_goes_on():
    code = """
        shardscope.observe()
        def work():
            stream()
            os.kill(os.getpid(), signal.SIGSTOP)
            stream()
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        os.waitpid(worker.pid, os.WUNTRACED)
        for _ in range(200):
            shardscope.stats()
        os.kill(worker.pid, signal.SIGCONT)
        worker.join()
        tell(shardscope.stats().streams)
        """
    assert told(job(code, timeout=30)) == 2


def test_after_200_epochs_of_fresh_workers_the_rank_is_as_it_was_after_5(tmp_path):
    code = """
        import gc, psutil
        from shardscope_telemetry import present, steps, troubles
        from shardscope_telemetry.collect import recent
        from shardscope_telemetry.outputs import epochs as past_epochs, history
        from shardscope_telemetry.wire.status import live
        # So that these bounded histories are full after 5 epochs.
        steps.MAX_STEPS, recent._READS_KEPT, history.MAX_POINTS, history._RECENT_SPANS = 8, 2, 4, 4
        troubles.MOST_FOR_A_RANK = past_epochs.MAX_EPOCHS = 1
        present.RECENT_SECONDS = present._MARK_SECONDS = 0.001
        present._MOST_PERIODS, present._FRESH_PERIODS = 2, 1
        url, me = shardscope.observe(0, record=sys.argv[1]), psutil.Process()
        def epochs(count):
            for epoch in range(count):
                for worker in trainer.timed_pass(range(2), "train", epoch):
                    in_child(stream, f"s3://bucket/{count}-{epoch}-{worker}", 1)
            shardscope.diagnose()
            # The parts of the lost time appear once brief waits have added up, which may be late.
            series = sum("trainer_lost_part" not in line for line in page(url).splitlines())
            gc.collect()  # the recorder lets go of a pass's tallies at the first export after they are freed
            time.sleep(1.2)
            until(lambda: not (live.get().turns or live.get().stays))  # the record has taken them
            until(lambda: not any("request" in thread.name for thread in threading.enumerate()))
            counts = [series, threading.active_count(), len(me.net_connections("unix"))]
            return counts, me.num_fds(), min(blocks() for _ in range(5))
        def blocks():  # at any one moment, the rank's thread may be holding the record that it writes
            time.sleep(0.07)
            gc.collect()
            return sys.getallocatedblocks()
        stream(retries=1)
        tell([epochs(5), epochs(195), shardscope.stats().streams])
        """
    (early, early_fds, early_blocks), (late, late_fds, late_blocks), streams = told(job(code, tmp_path))
    assert streams == 401
    assert late == early
    assert late_fds <= early_fds + 1  # the record may be being written
    assert late_blocks - early_blocks < 1000  # 390 workers: fewer than three objects each


def test_two_jobs_on_one_host_keep_their_numbers_apart():
    start = "shardscope.observe(); in_child(stream); "
    other = source(start + "tell(0); input(); tell(shardscope.stats().streams)")
    with service([sys.executable, "-c", other], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        assert told(job(start + "in_child(stream); tell(shardscope.stats().streams)")) == 2
        assert first.communicate(b"\n")[0] == b"1\n"


def test_a_child_that_becomes_a_rank_takes_its_own_workers_with_it():
    code = """
        shardscope.observe()
        def rank():
            stream()
            shardscope.observe()
            for _ in range(3):
                in_child(stream)
            assert shardscope.stats().streams == 3
        in_child(rank)
        tell(shardscope.stats().streams)
        """
    assert told(job(code)) == 1


def test_workers_without_a_rank_open_no_port_push_nothing_and_say_so_once(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        source(
            """
            import psutil, torch

            def read(batch):
                stream()
                return len(psutil.Process().net_connections("inet"))

            if __name__ == "__main__":
                options = dict(num_workers=2, collate_fn=read, multiprocessing_context="spawn")
                tell(list(torch.utils.data.DataLoader(range(4), **options)))
            """
        )
    )
    with Collector() as collector:
        result = run_python(script, env=collector.env | {"SHARDSCOPE_PROMETHEUS_PORT": free_port()})
    assert told(result) == [0] * 4
    assert not collector.raw
    assert result.stderr.count("shardscope.observe() in the main process") == 1


def test_a_fork_starts_no_thread_unless_it_is_a_dataloaders_whose_workers_then_report(tmp_path):
    code = """
        import psutil, torch

        def assert_nothing_started():
            assert threading.active_count() == 1 and not psutil.Process().net_connections("unix")

        def fork():
            if not (pid := os.fork()):
                os._exit(threading.active_count())
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1

        class Files(torch.utils.data.Dataset):
            def __len__(self):
                return 6

            def __getitem__(self, index):
                return len(shardscope.open(sys.argv[1]).read())

        fork()
        in_child(assert_nothing_started)
        list(torch.utils.data.DataLoader([0], collate_fn=lambda batch: fork()))
        assert_nothing_started()

        list(torch.utils.data.DataLoader(Files(), num_workers=2, multiprocessing_context="fork"))
        fork()
        tell([shardscope.stats().streams, shardscope.stats().bytes_read])
        """
    (tmp_path / "file").write_bytes(bytes(100))
    assert told(job(code, tmp_path / "file")) == [6, 600]


def test_only_this_users_processes_are_trusted(monkeypatch):
    near, far = socket.socketpair()
    with near, far:
        assert channel.is_own_user(near)
        monkeypatch.setattr("os.geteuid", lambda: 54321)
        # Elsewhere the socket's private folder keeps others out.
        assert channel.is_own_user(near) == (sys.platform != "linux")


def test_importing_starts_nothing_and_one_switch_turns_everything_off(tmp_path):
    code = """
        import psutil
        assert shardscope.observe(0, record=sys.argv[1]) is None
        assert list(shardscope.watch([1, 2])) == [1, 2]
        stream(retries=1)
        in_child(stream)
        assert threading.active_count() == 1 and psutil.Process().net_connections("inet") == []
        assert "telemetry is off" in str(shardscope.diagnose())
        tell([any(shardscope.stats().as_dict().values()), shardscope.collect_throughput_stats()])
        """
    with Collector() as collector:
        result = job(code, tmp_path / "record", env=collector.env | {"SHARDSCOPE_TELEMETRY": 0})
    assert told(result) == [False, {}]
    assert not (result.stderr or collector.raw or list(tmp_path.iterdir()))


def test_looking_at_a_thread_survives_collections_that_let_go_of_the_gil():
    """Python 3.11 collects while it makes frame objects, and then crashes or hangs if the thread moves on."""
    code = """
        import gc
        from shardscope_telemetry import stacks
        def deep(depth):
            return deep(depth - 1) if depth else time.sleep(0)
        def busy():
            while time.monotonic() < until:
                deep(300)
        gc.callbacks.append(lambda *_: time.sleep(0))
        gc.set_threshold(20)
        sys.setswitchinterval(1e-5)
        until, depths = time.monotonic() + float(sys.argv[1]), set()
        (thread := threading.Thread(target=busy)).start()
        while thread.is_alive():
            depths.add(len(stacks.of_thread(thread.ident)))
        tell([max(depths) > 300, gc.get_threshold()[0]])
        """
    assert told(job(code, 1)) == [True, 20]
