"""Processes that run a pipeline, and the hand-over of their batches to the trainer."""
