"""What the parts of a running pipeline have in common in one process."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from shardscope.pipeline.in_hand import InHand
from shardscope.pipeline.items import SampleId
from shardscope.pipeline.memory import Memory
from shardscope_telemetry.catalogue import Metric
from shardscope_telemetry.emit import events
from shardscope_telemetry.ledger import Tally


@dataclass
class Context:
    memory: Memory
    seeding: bool  # whether the global generators are seeded before the user's code runs
    several_inputs: bool = False
    in_hand: InHand = field(default_factory=InHand)
    # What has killed a worker too often, as `InHand.read` gave it, and how that worker died.
    fatal: dict[tuple[SampleId, bool], str] = field(default_factory=dict)
    # Shared by the partitions of one process, for as long as any of them reads by it.
    plans: "weakref.WeakValueDictionary[Hashable, Any]" = field(default_factory=weakref.WeakValueDictionary)
    _tallies: dict[Hashable, Tally] = field(default_factory=dict)

    def tally(self, metric: Metric, **labels: str) -> Tally:
        key = (metric, *labels.values())
        if key not in self._tallies:
            self._tallies[key] = events.tally(metric, **labels)
        return self._tallies[key]
