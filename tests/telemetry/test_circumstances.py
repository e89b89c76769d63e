"""The verdict tells what is out of the ordinary about a job, where that bears on its cause."""

import contextlib
import datetime
import functools
import gc
import gzip
import http.server
import io
import mmap
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem
from PIL import Image

import shardscope
from shardscope import DataLoader, ReadAhead, StreamingDataset
from shardscope.testing import Faults, tar_bytes
from shardscope_telemetry import catalogue
from shardscope_telemetry.explain.verdict import judge
from shardscope_telemetry.ledger import Ledger
from tests.integrations.conftest import on_ranks
from tests.pipeline.support import write_numbers
from tests.telemetry.jobs import job, told
from tests.telemetry.test_diagnosis import PREFIX, delayed, put_shards

SMALL_RANGES = ReadAhead(range_bytes=1 << 20)


@pytest.fixture
def name():
    return uuid.uuid4().hex


def verdict_on(dataset, name, **options):
    began = shardscope.diagnose(name)
    list(DataLoader(dataset, 8, collate_fn=len, **options))
    return shardscope.diagnose(name, since=began)


def test_a_proxy_is_named_without_its_login(name, monkeypatch):
    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(delayed(0.6, 200) if self.path.endswith("jsonl") else 404)
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"1\n" * (self.command == "GET"))

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy, ThreadPoolExecutor() as threads:
        threads.submit(proxy.serve_forever, 0.01)
        monkeypatch.setenv("HTTP_PROXY", f"http://me:hunter2@127.0.0.1:{proxy.server_port}")
        try:
            found = verdict_on(StreamingDataset("http://127.0.0.1:9/a.jsonl", name=name), name)
        finally:
            proxy.shutdown()
    assert f"the proxy at 127.0.0.1:{proxy.server_port}" in str(found) and "hunter2" not in str(found)
    assert "NO_PROXY" in found.advice[0]


def test_a_certificate_that_is_refused_is_no_outage_to_ride_out(tls_store, name, monkeypatch):
    put_shards(tls_store, 1)
    retry = shardscope.Retry(first_contact_seconds=1.5)
    for variable in ("AWS_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.delenv(variable)
    began = shardscope.diagnose(name)
    with pytest.raises(shardscope.UnavailableError):
        list(DataLoader(StreamingDataset(tls_store.urls(), name=name, retry=retry), 8))
    found = shardscope.diagnose(name, since=began)
    assert "does not trust its certificate" in found.verdict and len(found.advice) == 1, str(found)


def test_a_connection_that_goes_silent_is_a_failure_and_no_lack_of_bandwidth(store, name):
    put_shards(store, 10)
    retry = shardscope.Retry(timeout_seconds=0.25, max_backoff_seconds=0.01)
    dataset = StreamingDataset(PREFIX, name=name, retry=retry, read_ahead=ReadAhead(connections=1))
    for url in store.urls():
        store.script(url, "hang")
    found = verdict_on(dataset, name)
    assert found.whole.causes.get("bandwidth", 0) < found.wait_seconds / 2, str(found)


def test_a_tracer_is_named_and_more_workers_are_not_advised(tmp_path, name):
    dataset = StreamingDataset(write_numbers(tmp_path, [8]), name=name).map(functools.partial(delayed, 0.2))
    tracemalloc.start()
    try:
        found = verdict_on(dataset, name)
    finally:
        tracemalloc.stop()
    assert "tracemalloc is on" in found.verdict and found.advice == ("a run with that turned off",)


def test_code_whose_time_goes_to_page_faults_is_told_so(tmp_path, name):
    def touch(sample):
        until = time.thread_time() + 0.1
        while time.thread_time() < until:
            with mmap.mmap(-1, 1 << 20) as fresh:
                fresh[::4096] = bytes(256)

    # In a worker, since the kernel's figures for this thread have the earlier tests in them.
    dataset = StreamingDataset(write_numbers(tmp_path, [40]), name=name).map(touch)
    assert "for page faults" in str(verdict_on(dataset, name, num_workers=1))


def test_steps_that_wait_for_a_core_are_told_so(tmp_path, name):
    loader = DataLoader(StreamingDataset(write_numbers(tmp_path, [24]), name=name), 1)
    began, cores = shardscope.diagnose(name), os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as neighbour:
        try:
            for _ in loader:
                until = time.monotonic() + 0.12
                while time.monotonic() < until:
                    pass
        finally:
            neighbour.kill()
            os.sched_setaffinity(0, cores)
    assert "of its steps waiting for a core" in shardscope.diagnose(name, since=began).verdict


def test_a_loop_that_starts_a_pass_for_each_batch_is_told_so(store, name):
    put_shards(store, 2)
    loader = DataLoader(StreamingDataset(PREFIX, name=name), 2, collate_fn=len)
    store.set_faults(Faults(latency=0.5))
    began = shardscope.diagnose(name)
    for _ in range(3):
        next(iter(loader))
    found = shardscope.diagnose(name, since=began)
    assert "3 passes" in found.verdict and len(found.advice) == 1 and "one iterator" in found.advice[0]


def test_a_sampler_that_reads_whole_row_groups_is_told_how_much_more_it_reads(store, name):
    pq.write_table(pa.table({"x": [os.urandom(1000) for _ in range(6000)]}), file := io.BytesIO(), 1000)
    store.put(f"{PREFIX}a.parquet", file.getvalue())
    dataset = StreamingDataset(PREFIX, name=name, read_ahead=ReadAhead(budget_bytes=2 << 20))
    store.set_faults(Faults(latency=0.5))
    found = verdict_on(dataset, name, sampler=range(0, 6000, 250))
    assert "times the bytes of the samples" in found.verdict and "rewrite" in found.advice[0], str(found)


def test_a_table_of_very_many_columns_is_named_for_its_parsing(tmp_path, name):
    pq.write_table(pa.table({f"x{at}": range(4) for at in range(120)}), tmp_path / "a.parquet")
    began = shardscope.diagnose(name)
    list(DataLoader(StreamingDataset(tmp_path, name=name), 1, collate_fn=functools.partial(delayed, 0.3)))
    assert "A sample has 120 fields" in str(shardscope.diagnose(name, since=began))


@pytest.mark.parametrize("every", [1, 8])
def test_progressive_jpegs_are_named_only_if_they_are_most(tmp_path, name, every):
    for number in range(64):
        Image.new("RGB", (32, 32)).save(tmp_path / f"{number:02}.jpg", progressive=number % every == 0)
    dataset = StreamingDataset(tmp_path, name=name, format="files")
    dataset = dataset.map(lambda sample: delayed(0.02, shardscope.images.load(sample["jpg"], 16)))
    assert ("are progressive" in str(verdict_on(dataset, name))) == (every == 1)


def test_a_small_part_of_a_split_is_told_that_it_reads_all_the_data(store, name):
    put_shards(store, 8, 100)
    part = StreamingDataset(PREFIX, name=name).split({"train": 0.95, "validation": 0.05})["validation"]
    store.set_faults(Faults(latency=0.3))
    found = verdict_on(part, f"{name}/validation")
    assert "reads 20 times what it gives" in found.verdict, str(found)
    assert len(found.advice) == 1 and "microshard" in found.advice[0]


def test_a_join_in_another_order_is_told_how_much_more_it_reads(store, name):
    ahead, parts = ReadAhead(budget_bytes=2 << 20), {}
    for part, ids in {"a": np.arange(600), "b": np.random.default_rng(0).permutation(600)}.items():
        for at, some in enumerate(np.split(ids, 20)):
            table = pa.table({"id": some, "x": [os.urandom(5000) for _ in some]})
            pq.write_table(table, file := io.BytesIO())
            store.put(f"{PREFIX}{part}/{at:02}.parquet", file.getvalue())
        parts[part] = StreamingDataset(f"{PREFIX}{part}/", name=f"{name}-{part}", read_ahead=ahead)
    dataset = shardscope.join(parts, on="id", name=name)
    store.set_faults(Faults(latency=0.2))
    found = verdict_on(dataset, name)
    assert "times the bytes of the samples" in found.verdict and "order" in found.advice[0], str(found)


def test_a_rank_that_validates_alone_is_named_for_it(tmp_path):
    files = write_numbers(tmp_path, [40, 40])

    def train():
        for _ in DataLoader(StreamingDataset(files), 8, collate_fn=len):
            if dist.get_rank() == 0:
                for _ in DataLoader(StreamingDataset(files, name="val", world_size=1), 8, collate_fn=len):
                    time.sleep(0.11)
            dist.all_reduce(torch.zeros(1))
        shardscope.diagnose()
        dist.barrier()
        return shardscope.diagnose().verdict

    for said in on_ranks(2, train):
        assert re.search("the steps of rank 0 .* alone runs another loader.* 50 batches", said), said


def test_a_watched_loader_that_gets_its_batches_from_another_rank_does_not_wait_on_storage(name):
    def dispatched():
        for _ in range(20):
            time.sleep(0.1 * (dist.get_rank() == 0))
            dist.broadcast(batch := torch.zeros(1), 0)
            yield batch

    def train():
        list(shardscope.watch(dispatched(), name))
        causes = shardscope.diagnose(name).whole.causes
        dist.barrier()
        return next(iter(causes))

    assert on_ranks(2, train) == ["bandwidth", "other_rank"]


def test_a_sign_in_page_in_place_of_a_shard_is_no_replaced_object():
    class Gateway(http.server.BaseHTTPRequestHandler):
        is_signed_in = True

        def do_GET(self):
            self.send_response(200 if self.path.endswith("jsonl") else 404)
            self.send_header(*(("ETag", '"1"') if self.is_signed_in else ("Content-Type", "text/html")))
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"1\n")

    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as server,
        ThreadPoolExecutor() as threads,
    ):
        threads.submit(server.serve_forever, 0.01)
        try:
            dataset = StreamingDataset(f"http://127.0.0.1:{server.server_port}/a.jsonl")
            Gateway.is_signed_in = False
            with pytest.raises(shardscope.CredentialsError, match="Sign in again"):
                list(dataset)
        finally:
            server.shutdown()


def test_ranks_in_different_collectives_are_told_so_and_neither_is_blamed(tmp_path):
    files = write_numbers(tmp_path, [40, 40])

    def train():
        steps, epochs = (dist.new_group(timeout=datetime.timedelta(seconds=7)) for _ in range(2))
        with pytest.raises(RuntimeError):
            for step, _ in enumerate(DataLoader(StreamingDataset(files), 8, collate_fn=len)):
                if step < 4 or dist.get_rank() == 1:
                    dist.all_reduce(torch.zeros(1), group=steps)
            dist.barrier(epochs)
        shardscope.diagnose()  # which posts this rank's part at once
        dist.barrier()
        return shardscope.diagnose().verdict

    for said in on_ranks(2, train):
        assert re.search("different collectives: rank 0 at .*barrier; rank 1 at .*all_reduce", said), said


def test_reads_that_queue_for_a_synchronous_filesystem_are_told_so(tmp_path, name):
    class Slow(LocalFileSystem):
        protocol = "slow"

        def _open(self, *arguments, **options):
            return delayed(0.4, super()._open(*arguments, **options))

    dataset = StreamingDataset(str(write_numbers(tmp_path, [4] * 4)), name=name, filesystem=Slow())
    assert "one call at a time" in str(verdict_on(dataset, name))


def test_a_server_that_ignores_ranges_is_named_and_more_read_ahead_is_not_advised(store, name):
    store.put(f"{PREFIX}a.jsonl", b'"%b"\n' % (b"x" * 100_000) * 30)
    store.set_faults(Faults(ignore_range=True, rate=2e6))
    dataset = StreamingDataset(f"{store.endpoint}/bucket/train/a.jsonl", name=name, read_ahead=SMALL_RANGES)
    found = verdict_on(dataset, name)
    assert "ignores Range" in found.verdict and len(found.advice) == 1, str(found)


def test_steps_that_are_long_again_and_again_are_told():
    ledger = Ledger()
    for step in range(100):
        ledger.add(catalogue.BATCHES, 1, {"dataset": "train"})
        ledger.add(catalogue.TRAINER_STEP, 0.04 if step % 25 else 1.2, {"dataset": "train"})
    assert (
        "4 steps took over 0.25 s, where most take under 0.05 s. That is at least 46%"
        in judge(ledger).verdict
    )


def test_ranges_that_were_made_tiny_are_named_and_packing_is_not_advised(store, name):
    store.put(f"{PREFIX}a.jsonl", b'"%b"\n' % (b"x" * 1000) * 40)
    store.set_faults(Faults(latency=0.15))
    dataset = StreamingDataset(PREFIX, name=name, read_ahead=ReadAhead(range_bytes=4096, connections=1))
    found = verdict_on(dataset, name)
    assert "Each request asks for only 4.1 kB" in found.verdict and "pack" not in str(found), str(found)


def test_a_timeout_that_was_made_too_short_is_named_and_the_store_is_not_blamed(store, name):
    put_shards(store, 6)
    retry = shardscope.Retry(timeout_seconds=0.25, max_backoff_seconds=0.01)
    dataset = StreamingDataset(PREFIX, name=name, retry=retry, read_ahead=ReadAhead(connections=1))
    for url in store.urls():
        store.script(url, "hang")
    found = verdict_on(dataset, name)
    assert found.advice[0].startswith("the default retry=") and "fails fewer" not in str(found), str(found)


def test_a_long_pause_after_one_failure_is_no_outage(store, name):
    put_shards(store, 1)
    dataset = StreamingDataset(PREFIX, name=name, retry=shardscope.Retry(backoff_seconds=4))
    store.script(store.urls()[0], "reset")
    found = verdict_on(dataset, name)
    assert found.cause == "retries" and "Retry(backoff_seconds=4)" in found.verdict, str(found)
    assert "The latest failure: " in str(found)


@pytest.mark.parametrize(("limit", "fact"), [(None, "no longer found in it"), ("12KiB", "The cache is full")])
def test_a_cache_that_is_emptied_is_told_from_one_that_is_full(store, name, tmp_path, limit, fact):
    for number in range(6):
        store.put(f"{PREFIX}{number}.jsonl", b'"%b"\n' % (b"x" * 5000))
    dataset = StreamingDataset(PREFIX, name=name, cache_dir=tmp_path, cache_bytes=limit)
    list(dataset)
    for entry in tmp_path.glob("*/*") if limit is None else ():
        entry.unlink()
    store.set_faults(Faults(latency=1.1))
    time.sleep(1.1)
    text = str(verdict_on(dataset, name))
    assert fact in text and ("no longer found" in text) != ("is full" in text), text


def test_reads_that_a_look_gave_up_are_not_taken_for_lost_entries(store, name, tmp_path):
    for number in range(6):
        store.put(f"{PREFIX}{number}.jsonl", b"1\n" * 50)
    dataset = StreamingDataset(PREFIX, name=name, cache_dir=tmp_path)
    for url in store.urls()[1:]:
        store.script(url, "hang")
    next(iter(dataset))
    store.set_faults(Faults(latency=1.1))
    time.sleep(1.1)
    text = str(verdict_on(dataset, name))
    assert "cold and still filling" in text and "no longer found" not in text, text


@pytest.mark.parametrize("is_resuming", [True, False])
def test_skipping_to_resume_is_told_from_gathering_batches_for_a_step(tmp_path, name, is_resuming):
    dataset = StreamingDataset(write_numbers(tmp_path, [160]), name=name).map(
        functools.partial(delayed, 0.01)
    )
    began = shardscope.diagnose(name)
    for step, _ in enumerate(DataLoader(dataset, 1, collate_fn=len)):
        if step > 150 if is_resuming else step % 40 == 39:
            time.sleep(0.01)
    assert ("without working on them" in str(shardscope.diagnose(name, since=began))) == is_resuming


def test_a_pass_that_only_counts_its_batches_is_told(tmp_path, name):
    dataset = StreamingDataset(write_numbers(tmp_path, [80]), name=name).map(functools.partial(delayed, 0.01))
    began, loader = shardscope.diagnose(name), DataLoader(dataset, 1, collate_fn=len)
    count = sum(1 for _ in loader)
    for _ in zip(range(count // 8), loader, strict=False):
        time.sleep(0.01)
    assert "batches without working on them" in str(shardscope.diagnose(name, since=began))


def test_a_line_in_code_that_a_library_made_is_told_by_its_caller(tmp_path, name):
    made = eval("lambda: time.sleep(0.15)")

    def encode(sample):
        return made()

    found = verdict_on(StreamingDataset(write_numbers(tmp_path, [8]), name=name).map(encode), name)
    assert " in encode" in found.verdict and "<string>" not in str(found)


def test_the_time_of_a_sampler_counts_as_waiting(tmp_path, name):
    class Slow(list):
        def __iter__(self):
            return delayed(1.5, super().__iter__())

    dataset = StreamingDataset(write_numbers(tmp_path, [16]), name=name)
    found = verdict_on(dataset, name, sampler=Slow(range(16)))
    assert found.verdict.startswith("Waiting on the sampler") and found.wait_seconds >= 1.5, str(found)


def test_a_slow_start_of_the_workers_is_told_with_its_line(tmp_path, name):
    dataset = StreamingDataset(write_numbers(tmp_path, [16]), name=name)
    found = verdict_on(dataset, name, num_workers=1, worker_init_fn=functools.partial(delayed, 1.2))
    assert found.cause == "startup" and " in delayed" in found.verdict, str(found)
    assert found.advice[0].startswith("a cheaper worker_init_fn")


def test_the_batches_that_seek_skips_count_as_waiting(tmp_path, name):
    dataset = StreamingDataset(write_numbers(tmp_path, [16]), name=name).filter(
        functools.partial(delayed, 0.1)
    )
    began, loader = shardscope.diagnose(name), DataLoader(dataset, 4, collate_fn=len, num_workers=1)
    loader.seek(3)
    found = shardscope.diagnose(name, since=began)
    assert found.verdict.startswith("Waiting on seek()") and "load_state_dict" in found.advice[0], str(found)


def test_a_stage_that_gathers_many_batches_is_named_for_its_bursts(tmp_path, name):
    dataset = StreamingDataset(write_numbers(tmp_path, [200]), name=name)
    found = verdict_on(dataset.map_batches(functools.partial(delayed, 0.7), 200, name="tokenize"), name)
    assert "tokenize (size=200)" in found.verdict and found.advice[0].startswith("a lower size="), str(found)


def test_workers_that_partitions_leave_unused_are_told(tmp_path, name):
    dataset = StreamingDataset(write_numbers(tmp_path, [16]), name=name, partitions=1)
    found = verdict_on(dataset.map(functools.partial(delayed, 0.2)), name, num_workers=2)
    assert "only 1 of its 2 workers" in found.verdict and "partitions=" in found.advice[0], str(found)


def test_workers_that_each_read_all_of_one_shard_are_told_so(store, name):
    lines = (b'"%b"\n' % os.urandom(500).hex().encode() for _ in range(600))
    store.put(f"{PREFIX}a.jsonl.gz", gzip.compress(b"".join(lines)))
    dataset = StreamingDataset(PREFIX, name=name)
    store.set_faults(Faults(rate=1.5e5))
    assert "2 workers share each shard" in str(verdict_on(dataset, name, num_workers=2))


def test_a_line_is_told_with_the_library_that_it_calls(tmp_path, name):
    dataset = StreamingDataset(write_numbers(tmp_path, [8]), name=name)
    found = verdict_on(dataset.map(lambda sample: threading.Event().wait(0.15)), name)
    assert "in <lambda>, calling threading's wait" in str(found)


def test_a_line_is_told_with_its_caller_and_where_the_library_spends_its_time(tmp_path, name):
    def pause():
        queue.Queue().get(timeout=0.15)

    def augment(sample):
        with contextlib.suppress(queue.Empty):
            pause()

    found = verdict_on(StreamingDataset(write_numbers(tmp_path, [8]), name=name).map(augment), name)
    assert "in pause from augment, calling queue's get, mostly in wait" in found.verdict


@pytest.mark.parametrize("workers", [0, 1])
def test_quick_python_code_is_not_taken_for_the_next_line_that_lets_go_of_the_gil(tmp_path, name, workers):
    def spin():
        until = time.thread_time() + 0.002
        while time.thread_time() < until:
            pass

    def prepare(sample):
        spin()
        time.sleep(0.0001)
        return sys.getswitchinterval()

    dataset = StreamingDataset(write_numbers(tmp_path, [1200]), name=name).map(prepare)
    began = shardscope.diagnose(name)
    intervals = list(DataLoader(dataset, 8, collate_fn=max, num_workers=workers))
    found = shardscope.diagnose(name, since=began)
    assert re.search(r"hottest lines: \S+ in spin", found.verdict) and max(intervals) == 0.005, str(found)


def test_replies_whose_data_never_comes_are_no_lack_of_bandwidth(store, name):
    put_shards(store, 4)
    patient = {"retry": shardscope.Retry(timeout_seconds=7), "watchdog": shardscope.Watchdog(enabled=False)}
    dataset = StreamingDataset(PREFIX, name=name, **patient)
    for url in store.urls():
        store.script(url, "stall")
    found = verdict_on(dataset, name)
    assert found.cause == "outage" and "does not come" in found.verdict, str(found)


def test_a_comprehension_is_named_by_its_function(tmp_path, name):
    def tokenize(sample):
        return [time.sleep(0.05) for _ in range(3)]

    found = verdict_on(StreamingDataset(write_numbers(tmp_path, [8]), name=name).map(tokenize), name)
    assert f":{tokenize.__code__.co_firstlineno + 1} in tokenize" in found.verdict


def test_the_time_of_an_operator_is_not_put_on_the_next_call_alone(tmp_path, name):
    seen = list(range(1_000_000))

    def is_new(sample):
        found = -1 in seen
        return bool(not found)

    dataset = StreamingDataset(write_numbers(tmp_path, [120]), name=name).filter(is_new)
    assert f"or the operator in line {is_new.__code__.co_firstlineno + 1}" in str(verdict_on(dataset, name))


def test_a_field_that_is_slow_to_decode_is_named(tmp_path, name):
    np.savez_compressed(file := io.BytesIO(), np.arange(1_000_000))
    samples = ({"__key__": f"{key}", "depth.npz": file.getvalue(), "cls": b"1"} for key in range(8))
    (tmp_path / "a.tar").write_bytes(tar_bytes(samples))
    began, loader = (
        shardscope.diagnose(name),
        DataLoader(StreamingDataset(tmp_path, name=name, decode=True), 8, collate_fn=len),
    )
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline:
        list(loader)
    assert "decoding the field depth.npz" in str(shardscope.diagnose(name, since=began))


def test_the_loops_own_time_is_told_by_line_in_steps_and_between_passes(tmp_path, name):
    loader = DataLoader(StreamingDataset(write_numbers(tmp_path, [8]), name=name), 4, collate_fn=len)

    def step():
        time.sleep(0.6)

    def save():
        time.sleep(1.5)

    began = shardscope.diagnose(name)
    for _ in range(2):
        for _ in loader:
            step()
        save()
    text = str(shardscope.diagnose(name, since=began))
    assert re.search(r"between passes, at \S+ in save", text) and re.search(r"went to \S+ in step", text), (
        text
    )


def test_a_signal_that_comes_during_a_garbage_collection_is_not_lost():
    code = """
        import gc
        shardscope.observe()
        heap = [[] for _ in range(1_000_000)]
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.003)
            gc.collect()
            time.sleep(5)
        except KeyboardInterrupt:
            tell(len(gc.callbacks))
        """
    assert told(job(code)) == 1


def collecting(heap, sample):
    heap += ([] for _ in range(0 if heap else 1_000_000))
    return gc.collect()


def test_a_workers_garbage_collection_is_timed_apart_from_its_stage(tmp_path, name):
    dataset = StreamingDataset(write_numbers(tmp_path, [24]), name=name).map(
        functools.partial(collecting, [])
    )
    parts = verdict_on(dataset, name, num_workers=1).whole.parts
    assert sum(seconds for part, seconds in parts.items() if part.activity == "gc") > 0.05, parts


def pausing(sample):
    resumer = subprocess.Popen(["sh", "-c", f"sleep 2; kill -CONT {os.getpid()}"])
    os.kill(os.getpid(), signal.SIGSTOP)
    return resumer.wait()


def test_a_worker_that_is_paused_is_not_taken_for_slow_code(tmp_path, name):
    dataset = StreamingDataset(write_numbers(tmp_path, [1]), name=name).map(pausing)
    parts = verdict_on(dataset, name, num_workers=1).whole.parts
    assert sum(seconds for part, seconds in parts.items() if part.activity == "paused") > 1, parts


@pytest.mark.parametrize(("wanted", "hint"), [("jpg", "may call that field 'jpeg'"), ("txt", "lie apart")])
def test_a_missing_field_is_held_against_those_that_the_sample_has(tmp_path, wanted, hint):
    (tmp_path / "a.tar").write_bytes(tar_bytes([{"__key__": "0", "jpeg": b"1"}]))
    with pytest.raises(shardscope.TransformError, match=hint):
        list(StreamingDataset(tmp_path).map(lambda sample: sample[wanted]))
