"""Jobs that only Prometheus has to judge, staged beside the incidents.

python -m tests.incidents.scenes FOLDER PORTS_AS_JSON PROMETHEUS_URL
"""

import itertools
import json
import os
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import shardscope
from shardscope import DataLoader
from shardscope.drill import servers
from shardscope.testing import Faults
from tests.incidents import staging
from tests.incidents.staging import FORK, PORTS, together


def join(job, rank, world_size):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
    return job.observe(rank)


def endless(job, transform=len, **options):
    loader = DataLoader(job.dataset(transform, rank=0, world_size=1, **options), 4, collate_fn=list)
    return job.timed(itertools.chain.from_iterable(itertools.repeat(loader)))


def seen(job, query, patience=60):
    """Waits for Prometheus, however busy the machine is. If it waits in vain, the tests will say."""
    query = query.replace("RUN", f'run="{job.folder.name}"')
    deadline = time.monotonic() + patience
    while not servers.query(sys.argv[3], query) and time.monotonic() < deadline:
        time.sleep(0.5)


def until_firing(job, alert):
    """An event that is set once Alertmanager has had time to pass that alert on."""
    done = FORK.Event()

    def watch():
        seen(job, f'ALERTS{{RUN, alertname="Shardscope{alert}", alertstate="firing"}}')
        time.sleep(3)
        done.set()

    FORK.Process(target=watch).start()
    return done


def straggler(job):
    """Three ranks that meet at each step, with no process group. Rank 2 halves their speed."""
    barrier, done = FORK.Barrier(3), until_firing(job, "TrainingStarved")

    def rank(number):
        join(job, number, 3)
        for _ in endless(job, lambda _: staging.pause(0.05 * (number == 2))):
            time.sleep(0.2)
            if done.is_set():
                return barrier.abort()
            try:
                barrier.wait()
            except threading.BrokenBarrierError:
                return

    together(rank, 3)


def rank_killed(job):
    """The others wait for it inside their step, as in a collective."""
    done = until_firing(job, "RankMissing")

    def rank(number):
        join(job, number, 3)
        for count, _ in enumerate(endless(job)):
            time.sleep(0.2)
            if count == 20:
                if number == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                return done.wait()

    together(rank, 3)


def crash_loop(job):
    def attempt(_):
        job.observe()
        for _ in itertools.islice(endless(job), 20):
            time.sleep(0.01)
        seen(job, f'shardscope_info{{RUN, attempt="{os.environ["TORCHELASTIC_RESTART_COUNT"]}"}}')
        raise RuntimeError("The step failed.")

    for number in range(4):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(number)
        together(attempt, 1)


def issuer_outage(job):
    """Refreshes fail, the keys run out, and reads stop until the issuer is back."""
    done = until_firing(job, "NoProgress")
    job.observe()
    refresh = shardscope.Refresh(retry_seconds=0.5, expired_seconds=60)
    batches = endless(job, remote=True, key_lifetime=4, refresh=refresh)
    threading.Thread(target=lambda: (done.wait(), job.store.set_faults(Faults(key_lifetime=3600)))).start()
    for count, _ in enumerate(batches):
        time.sleep(0.1)
        if count == 10:
            job.store.set_faults(Faults(key_lifetime=4, issuer="down"))
        if done.is_set():
            break


def paused(job):
    """A long evaluation inside a pass, and at the end rank 0 stays behind to save."""

    def rank(number):
        join(job, number, 2)
        for count, _ in enumerate(itertools.islice(endless(job), 20)):
            time.sleep(10 if count == 10 else 0.1)
        time.sleep(10 * (number == 0))

    together(rank, 2)


def play(scenes, incidents=()):
    """As the command line says."""

    def run(scene):
        scene(staging.new_job(folder / "scenes" / scene.__name__))

    folder = Path(sys.argv[1])
    PORTS.update(json.loads(sys.argv[2]))
    staging.stage(
        [*(partial(run, each) for each in scenes), *staging.incidents(folder / "incidents", incidents)]
    )


SCENES = {straggler: 3, rank_killed: 3, crash_loop: 1, issuer_outage: 1, paused: 2}  # with their ranks
PAGES = {scene.__name__: ranks for scene, ranks in SCENES.items()}
PAGES |= {name: staging.ranks_of(name) for name in staging.NAMES}

if __name__ == "__main__":
    play(SCENES, staging.NAMES)
