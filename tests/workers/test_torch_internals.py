"""Pinning needs an accelerator, so this checks only that what it calls is still there."""

import pytest
import torch
from torch.utils.data._utils import pin_memory

from shardscope import DataLoader, StreamingDataset
from tests.pipeline.support import write_numbers


class Pinnable(list):
    def pin_memory(self):
        return "pinned", list(self)


def test_torch_still_pins_a_batch_by_one_call():
    assert pin_memory.pin_memory({"a": Pinnable([1])}) == {"a": ("pinned", [1])}


@pytest.mark.parametrize("workers", [0, 1])
def test_pin_memory_pins_every_batch_where_it_can_and_otherwise_warns(tmp_path, monkeypatch, workers):
    dataset = StreamingDataset(write_numbers(tmp_path, [2]))
    loader = DataLoader(dataset, 2, num_workers=workers, pin_memory=True, collate_fn=Pinnable)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="pin_memory"):
        assert list(loader) == [[0, 1]]
    devices = []
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 3)
    monkeypatch.setattr(torch.accelerator, "set_device_index", devices.append)
    assert (list(loader), set(devices)) == ([("pinned", [0, 1])], {3})
