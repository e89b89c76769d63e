"""A hang in a loader whose workers are torch's, so that the rank cannot see into them."""

import re

import pytest

from tests.support.shards import write_shards
from tests.telemetry.jobs import job, told

CODE = """
    import ctypes, torch

    released, never = multiprocessing.Event(), lambda: None

    def in_python():
        released.wait(60)

    def holding_the_gil():
        time.sleep(0.1)
        while not released.is_set():
            ctypes.PyDLL(None).sleep(4)

    def ours(fault):
        transform = lambda sample: (fault() if sample["__key__"] == "00020" else time.sleep(0.01)) or 0
        return shardscope.StreamingDataset(sys.argv[1], transform=transform)

    class Own(list):
        def __getitem__(self, at):
            return (self.fault() if at == 20 else None) or 0

    def own(fault):
        Own.fault = staticmethod(fault)
        return Own(range(32))

    def train(name, dataset, workers, hangs=True):
        def look():
            try:
                until(lambda: shardscope.diagnose(name).cause == "hang")
                until(lambda: any("sample" in each for each in stalls))
                if name == "native":
                    until(lambda: any("in holding_the_gil" in each.get("line", "") for each in stalls))
                named.append(name)
                if name == "python":  # so that the hang is most of the waiting, however slow the start was
                    time.sleep(shardscope.diagnose(name).wait_seconds)
            finally:
                found = shardscope.diagnose(name)
                verdicts[name] = found.bottleneck, str(found)
                released.set()

        released.clear()
        options = {"multiprocessing_context": "fork"} if workers else {}
        looking = threading.Thread(target=look if hangs else never)
        looking.start()
        loader = torch.utils.data.DataLoader(dataset, 4, num_workers=workers, **options)
        for _ in shardscope.watch(loader, name):
            time.sleep(0.02)
        looking.join()
        causes[name] = shardscope.diagnose(name).cause

    class Processor:
        def on_end(self, span):
            if span.name == "shardscope.stall":
                stalls.append(dict(span.attributes))

    verdicts, causes, stalls, named = {}, {}, [], []
    shardscope.observe(span_processor=Processor())
    train("python", ours(in_python), 2)
    train("native", ours(holding_the_gil), 2)
    train("own", own(in_python), 0)
    train("own in workers", own(in_python), 2)
    train("healthy", ours(never), 2, hangs=False)
    assert len(named) == 4, f"only these were seen to hang while diagnose() was polled: {named}"
    # On a busy machine the first batch is overdue too, before any sample is in hand.
    tell([verdicts, causes, next(each for each in stalls if "sample" in each)])
"""


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder = write_shards(tmp_path_factory.mktemp("shards"), [16, 16])
    return job(CODE, folder, env={"SHARDSCOPE_OVERDUE_SECONDS": 1.5})


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("python", r"Worker 1 has been stuck for \d+ s on sample 00020 of \S+001\.tar, at \S+ in in_python"),
        ("native", r"Worker 1 has been stuck for \d+ s.*, at \S+ in holding_the_gil"),
        ("own", r"The main process has been stuck for \d+ s, at \S+ in in_python"),
        ("own in workers", r"The loader has been stuck for \d+ s\."),
    ],
)
def test_a_hang_is_named_as_closely_as_can_be_known(result, name, named):
    bottleneck, verdict = told(result)[0][name]
    assert bottleneck == "transform", verdict
    assert re.search(named, verdict) and "more workers" not in verdict, verdict


def test_the_log_and_a_span_have_the_sample_and_a_healthy_loader_has_no_hang(result):
    assert re.search(r"overdue.*worker 1 [^;]* on sample 00020 of [^;]* in in_python", result.stderr)
    assert re.search(r"overdue.*worker 1 [^;]* in holding_the_gil", result.stderr)
    _, causes, stall = told(result)
    assert (stall["sample"], stall["worker"], stall["awaited"]) == ("00020", 1, True)
    assert causes["python"] == "hang" and causes["healthy"] not in ("hang", "slow_sample")
