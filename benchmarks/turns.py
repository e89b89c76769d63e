"""Runs jobs in turns, each stopped during the others'.

A shared machine's speed drifts by a third within a minute. This way all jobs meet the same drift.
"""

import contextlib
import multiprocessing
import os
import signal
import time

_fork = multiprocessing.get_context("fork")


class _Job:
    def __init__(self, job):
        self._stopped_for, self._stopped_at = _fork.RawValue("d"), time.perf_counter()
        self._results, self._theirs = _fork.Pipe(duplex=False)
        self._process = _fork.Process(target=self._run, args=(job,))
        self._process.start()
        self._theirs.close()
        os.waitpid(self._process.pid, os.WUNTRACED)
        self.result = None

    def _run(self, job):
        os.setsid()
        os.kill(os.getpid(), signal.SIGSTOP)
        self._theirs.send(job(lambda: time.perf_counter() - self._stopped_for.value))

    def turn(self, seconds):
        self._stopped_for.value += time.perf_counter() - self._stopped_at
        os.killpg(self._process.pid, signal.SIGCONT)
        if self._results.poll(seconds):
            self.result = self._results.recv()
            self._process.join()
        else:
            os.killpg(self._process.pid, signal.SIGSTOP)
            self._stopped_at = time.perf_counter()

    def close(self):
        if self._process.is_alive():
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.join()


def in_turns(jobs, seconds):
    """What each job returns. It is given a clock that runs only in its own turns."""
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(contextlib.closing(_Job(job))) for job in jobs]
        while running := [each for each in started if each.result is None]:
            for each in running:
                each.turn(seconds)
        return [each.result for each in started]
