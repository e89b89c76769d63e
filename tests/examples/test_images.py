import re
import shutil
import statistics
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from PIL import Image

from shardscope.testing import Faults
from tests.examples.conftest import JOBS, example, noted_steps, program
from tests.support.cli import run_cli
from tests.support.manual import copy_programs

EPOCHS, STEPS_IN_EPOCH, SAMPLES, HELD_OUT, BATCH, LEARNING_RATE = 10, 30, 1440, 357, 48, 0.01
KILL_AT, LAST_SAVED = 110, 100  # both within the fourth epoch


@dataclass
class Run:
    folder: Path
    output: str

    @property
    def weights(self):
        model = torch.load(self.folder / "classifier.pt")["model"]
        return {name: value.tolist() for name, value in model.items()}

    @property
    def validations(self):
        return [(int(right), int(seen)) for right, seen in re.findall(r"(\d+) of (\d+) right", self.output)]

    def keys(self, attempt, steps, ranks=2):
        noted = [step for rank in range(ranks) for step in noted_steps(self.folder, attempt, rank)[steps]]
        return [key for step in noted for key in step["key"]]


@pytest.fixture(scope="module")
def train(torchrun):
    def run(url, folder, env, ranks=2, epochs=EPOCHS):
        settings = {"GLOBAL_BATCH": BATCH, "LEARNING_RATE": LEARNING_RATE, "SAVE_EVERY": 25}
        copy_programs("recipes/images.md", folder, DATA=url, EPOCHS=epochs, **settings)
        return Run(folder, torchrun(folder, ranks, JOBS / "classify_digits.py", env=env | {"FIELDS": "key"}))

    return run


@pytest.fixture(scope="module")
def calm(train, digits_bucket, tmp_path_factory):
    return train(f"s3://{digits_bucket.bucket}/digits", tmp_path_factory.mktemp("calm"), digits_bucket.env())


@pytest.fixture(scope="module")
def in_memory():
    return {
        name: {"pixels": torch.tensor(images) / 16, "label": torch.tensor(labels)}
        for name, (images, labels) in example("digits").splits().items()
    }


def test_the_recipe_as_printed_learns_from_a_folder_of_jpegs(tmp_path, torchrun):
    for split, count in (("train", 16), ("val", 5)):
        for colour in ("red", "green", "blue"):
            (folder := tmp_path / "photos" / split / colour).mkdir(parents=True)
            for number in range(count):
                Image.new("RGB", (30 + number, 40), colour).save(folder / f"{number}.jpg")
    for split in ("train", "val"):
        assert run_cli("pack", tmp_path / "photos" / split, tmp_path / "shards" / split).status == 0
    settings = {"CLASSES": 3, "SIZE": 16, "GLOBAL_BATCH": 8, "EPOCHS": 2, "LEARNING_RATE": 0.01, "WORKERS": 1}
    copy_programs("recipes/images.md", tmp_path, DATA="shards", **settings)
    assert Run(tmp_path, torchrun(tmp_path, 2, "classify.py")).validations[-1] == (15, 15)


def test_validation_on_two_ranks_counts_each_of_an_odd_number_of_images_once(calm, in_memory):
    digits = example("digits")
    model = digits.classifier()
    model.load_state_dict(torch.load(calm.folder / "classifier.pt")["model"])
    assert [seen for _, seen in calm.validations] == [HELD_OUT] * EPOCHS
    assert calm.validations[-1][0] == digits.correct(model, in_memory["val"]).sum()


def test_data_sorted_by_class_trains_within_a_point_of_a_full_shuffle(calm, in_memory):
    digits, train_step = example("digits"), program(calm.folder / "classify.py").train_step

    def accuracy_from_memory(seed):
        """With a full shuffle, or for a seed of None in the order of the shards."""
        model, data = digits.classifier(), in_memory["train"]
        optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, EPOCHS * STEPS_IN_EPOCH)
        torch.manual_seed(seed or 0)
        for _ in range(EPOCHS):
            order = data["label"].argsort(stable=True) if seed is None else torch.randperm(SAMPLES)
            for at in order.split(BATCH):
                train_step(model, optimizer, schedule, {field: values[at] for field, values in data.items()})
        return 100 * digits.correct(model, in_memory["val"]).float().mean().item()

    streamed = 100 * calm.validations[-1][0] / HELD_OUT
    shuffled = statistics.mean(map(accuracy_from_memory, range(3)))
    assert abs(streamed - shuffled) <= 1
    assert accuracy_from_memory(None) < shuffled - 2, "order must matter for the comparison to mean anything"


def test_faults_and_expiring_keys_leave_the_weights_as_they_are(
    train, calm, digits_on_fault_store, store, tmp_path
):
    store.set_faults(
        Faults(latency=0.2, reset=0.3, truncate=0.3, per_bytes=2**20, throttle=0.05, key_lifetime=2)
    )
    store.script(f"{digits_on_fault_store}/train/shard-000003.tar", "ok", "stall", "corrupt", 500, after=9000)
    issued_keys = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
    issued_keys["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = store.issuer_url

    stormy = train(digits_on_fault_store, tmp_path, issued_keys)

    counts = store.counts()
    assert min(counts.resets, counts.truncations, counts.throttles) > 0
    reads = [each.time for each in store.requests() if "/train/shard-" in each.url]
    assert max(reads) - min(reads) > store.faults.key_lifetime, "the first keys must have run out"
    assert stormy.weights == calm.weights


def test_a_killed_job_goes_on_with_the_same_weights_or_on_other_ranks(train, calm, digits_url, tmp_path):
    restarts = {"PET_MAX_RESTARTS": 1, "PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "127.0.0.1:0"}
    restarts["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = 1
    killed = train(digits_url, tmp_path / "killed", {"KILL_AT": KILL_AT} | restarts)
    assert killed.weights == calm.weights
    assert killed.keys(1, slice(None)) == calm.keys(0, slice(LAST_SAVED, None))

    (folder := tmp_path / "regrown").mkdir()
    shutil.copy(killed.folder / "when-killed.pt", folder / "classifier.pt")
    regrown = train(digits_url, folder, {}, ranks=3, epochs=5)
    every_sample, left = [f"{number:09}" for number in range(SAMPLES)], 4 * STEPS_IN_EPOCH - LAST_SAVED
    trained = killed.keys(0, slice(3 * STEPS_IN_EPOCH, LAST_SAVED))
    assert sorted(trained + regrown.keys(0, slice(left), ranks=3)) == every_sample
    assert sorted(regrown.keys(0, slice(left, None), ranks=3)) == every_sample
