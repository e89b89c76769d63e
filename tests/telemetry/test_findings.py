"""What is read from the error that ended a job."""

import pytest

from shardscope.errors import UnavailableError
from shardscope_telemetry.emit.trainer import timed_pass
from shardscope_telemetry.findings import ending_of


def gave_up(key, cause):
    return UnavailableError(f"Gave up on s3://bucket/{key}. Last cause: {cause}.")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (gave_up("0.tar", "HTTP 429"), "throttled"),
        (gave_up("0.tar", "HTTP 503 SlowDown"), "throttled"),
        (gave_up("shard-429.tar", "connection refused"), "outage"),
        (gave_up("throttle-logs/0.tar", "connection refused"), "outage"),
        (gave_up("0.tar", 'HTTP 500\n  File "train.py", line 429'), "outage"),
        (RuntimeError("It is possible that dataloader's workers are out of shared memory."), "shared_memory"),
        (RuntimeError("unable to allocate shared memory(shm) for file </torch_1_2_3>"), "shared_memory"),
        (RuntimeError("OutOfResources: out of resource: shared memory, Required: 131072"), "none"),
    ],
)
def test_a_cause_is_not_taken_from_a_shards_name_a_line_number_or_a_gpus_shared_memory(error, cause):
    assert ending_of(error, 0).cause == cause


def test_an_error_that_cannot_be_printed_reaches_the_trainer_as_it_is():
    class UnprintableError(Exception):
        def __str__(self):
            return self.message

    def batches():
        yield 1
        raise UnprintableError

    with pytest.raises(UnprintableError):
        list(timed_pass(batches(), "unprintable", 0))
