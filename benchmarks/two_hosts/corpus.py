"""Documents in which no token is used twice, so that counting tokens shows what was lost or repeated."""

import numpy as np

import shardscope

URL = "s3://bucket/documents"
DOCUMENTS, LONGEST = 16_000, 40
TOKENS = DOCUMENTS * LONGEST


def write():
    with shardscope.ShardWriter(URL, shard_samples=1000) as writer:
        for number in range(DOCUMENTS):
            writer.write({"cls": number, "bin": bytes(10_000)})
    shardscope.index(URL, target_bytes="200KB")


def is_wanted(sample):
    return int(sample["cls"]) % 10 != 0


def tokenize(sample):
    number = int(sample["cls"])
    return number * LONGEST + np.arange(1 + number * 7 % LONGEST)


def expected_counts():
    counts = np.zeros(TOKENS, np.uint8)
    for sample in filter(is_wanted, ({"cls": number} for number in range(DOCUMENTS))):
        counts[tokenize(sample)] = 1
    return counts
