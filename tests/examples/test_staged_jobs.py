import json
import statistics
from collections import Counter
from pathlib import Path

import numpy as np

import shardscope
from tests.examples.conftest import EXAMPLES, example
from tests.support import torchrun

KILL_AT, LAST_SAVED = 7, 5


def killed_and_resumed(name, url, folder):
    """The steps of two ranks up to their last checkpoint, and those of the one rank that went on from it."""
    job = Path(__file__).with_name("noted_job.py")
    env = {"PYTHONPATH": EXAMPLES, "EXAMPLE": name, "KILL_AT": KILL_AT}

    def steps(ranks, rank):
        lines = (folder / f"steps-{ranks}-{rank}.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    killed = torchrun(job, 2, url, folder / "run.pt", env=env, check=False)
    assert "SIGKILL" in killed.stderr and len(steps(2, 1)) == KILL_AT, killed.stderr
    torchrun(job, 1, url, folder / "run.pt", env=env)
    return steps(2, 0)[:LAST_SAVED] + steps(2, 1)[:LAST_SAVED], steps(1, 0)


def test_a_language_model_killed_on_two_ranks_gets_each_remaining_token_once_on_one(tmp_path):
    text, url = example("train_text"), str(tmp_path / "text")
    text.write_shards(url, documents=64)
    before, after = killed_and_resumed("train_text", url, tmp_path)

    kept = [sample["txt"].decode() for sample in shardscope.StreamingDataset(url) if text.is_prose(sample)]
    assert 10 < len(kept) < 60
    tokens = [token for each in kept for token in [*text.tokenizer().encode(each).ids, text.END_OF_TEXT]]
    trained = [np.array(step["input_ids"])[np.array(step["segment_ids"]) > 0] for step in before + after]
    assert Counter(np.concatenate(trained).tolist()) == Counter(tokens)
    assert len(after) > LAST_SAVED
    assert statistics.mean(step["loss"] for step in after[-4:]) < before[0]["loss"] - 1


def test_a_caption_matcher_killed_on_two_ranks_gets_each_remaining_good_pair_once_on_one(tmp_path):
    captions, url = example("train_captions"), str(tmp_path / "pairs")
    captions.write_shards(url, pairs=240)
    before, after = killed_and_resumed("train_captions", url, tmp_path)

    scores = {each["__key__"]: json.loads(each["json"])["score"] for each in shardscope.StreamingDataset(url)}
    good = [key for key, score in scores.items() if score >= captions.LOWEST_SCORE]
    assert 140 < len(good) < 200
    assert sorted(key for step in before + after for key in step["key"]) == sorted(good)
    shapes = [np.shape(step["pixels"])[:3] for step in before + after]
    assert {(width, height) for _, height, width in shapes} == set(captions.SHAPES)
    assert max(map(np.prod, shapes)) <= captions.BATCH_PIXELS
    assert len(after) > LAST_SAVED
    assert statistics.median(step["loss"] for step in after) < before[0]["loss"] / 2
