"""The cost of moving batches from the workers to the trainer."""

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.breakdown import breakdown_of
from shardscope_telemetry.explain.remarks.case import Case, Remarks, advise, names
from shardscope_telemetry.vitals import sized

FEW_ARRAYS = "batches of a few arrays or tensors, in place of many Python objects"
_BULKY_BYTES, _TRIFLING_BYTES = 8 << 20, 4 << 10
_MANY_A_SECOND = 500
_MOVING = ("collate", "handover", "receive")


def bulk(case: Case) -> Remarks:
    """Nothing, unless moving batches takes much of the waiting, for the size of their arrays."""
    total = case.basis.total
    arrays, objects = (total(metrics.BATCH_BYTES, kind=each) for each in ("arrays", "objects"))
    is_large = arrays > 10 * objects and case.readings.get("batch", 0) > _BULKY_BYTES
    if (
        is_large
        and sum(total(metrics.LOST_PARTS, activity=e) for e in _MOVING) > total(metrics.LOST_PARTS) / 2
    ):
        yield names(f"A batch is {sized(case.readings['batch'])} of arrays, which take time to copy.")
        change = "smaller batches in bytes: narrow dtypes such as uint8, widened or expanded on the GPU"
        yield advise(f"{change}, at half the size", case.if_costing(0.5, *_MOVING))


def receiving(case: Case) -> Remarks:
    rate = case.basis.total(metrics.BATCHES) / max(breakdown_of(case.basis, in_detail=False).seconds, 1)
    if rate > _MANY_A_SECOND or 0 < case.readings.get("batch", 0) < _TRIFLING_BYTES:
        yield names(f"The batches are tiny, {rate:,.0f} a second, and each has a fixed cost.")
        yield advise("a larger batch_size, here of twice the samples", case.if_costing(0.5, "receive"))
        return
    yield from [*bulk(case)] or [
        names("Unpickling them, and the garbage collection that it sets off, hold the trainer's GIL."),
        advise(FEW_ARRAYS, case.if_cured()),
    ]


def shared_memory(case: Case) -> Remarks:
    if misses := case.view.ledger.total(metrics.SHARED_MEMORY_MISSES):
        yield names(
            f"There is no room in shared memory (/dev/shm): {misses:,.0f} of the batches took a slower way."
        )
    change = "a larger /dev/shm: docker run --shm-size=8g or, on Kubernetes, an emptyDir with medium: Memory"
    yield advise(change, case.if_costing(0, "handover", "receive", "unknown"))
