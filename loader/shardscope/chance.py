"""Jitter for retries and refreshes."""

import random

# From 0 to 1. Not the `random` module's own generator: users seed it, alike in every worker and rank.
chance = random.SystemRandom().random
