import os
import threading

from shardscope_telemetry.wire import dumps


def test_a_stack_that_is_still_being_written_is_not_taken_for_the_main_threads(monkeypatch):
    monkeypatch.setattr(dumps, "_QUIET_SECONDS", 60)  # so only the end of the pipe ends the dump
    ours, theirs = os.pipe()
    os.write(theirs, b'Thread 0x2 (most recent call first):\n  File "other.py", line 1 in listen\n\n')

    def finish():
        os.write(theirs, b'Thread 0x1 (most recent call first):\n  File "train.py", line 7 in stuck\n')
        os.close(theirs)

    threading.Timer(0.05, finish).start()
    with open(ours):
        assert dumps.fetch(ours, os.getpid()) == [("train.py", 7, "stuck")]
