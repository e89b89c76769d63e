"""What a rank knows of its loaders, by the name of their dataset."""

from collections import defaultdict

from shardscope_telemetry.process import PerProcess


class Loaders:
    def __init__(self) -> None:
        self.workers: dict[str, int] = {}
        self.parts = defaultdict[str, set[str]](set)  # a mix's datasets, or the loaders inside a watched one

    def family(self, dataset: str) -> set[str]:
        """The name, and those of all that it draws on."""
        found, pending = set[str](), {dataset}
        while pending:
            found |= pending
            pending = set[str]().union(*(self.parts.get(name, ()) for name in pending)) - found
        return found


loaders = PerProcess(Loaders)
