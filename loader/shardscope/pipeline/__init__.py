"""From a source, through mixes and stages, to batches that each carry a cursor. It needs no torch."""
