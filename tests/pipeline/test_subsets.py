import pytest

import shardscope
from shardscope import ConfigurationError, StreamingDataset, mix
from tests.pipeline.support import flat, loader_of, stored, take, write_numbers
from tests.support.shards import number_of, write_shards

SHARES = {"train": 0.8, "validation": 0.15, "test": 0.05}


def members(dataset, **options):
    return {name: set(part) for name, part in dataset.split(SHARES, **options).items()}


def test_a_split_by_sample_is_disjoint_and_survives_an_index_a_copy_and_new_shards(tmp_path):
    parts = members(StreamingDataset(write_numbers(tmp_path / "a", [500, 500], indexed=False)))
    assert sorted(flat(parts.values())) == list(range(1000))
    assert all(abs(len(parts[name]) - 1000 * share) < 40 for name, share in SHARES.items())
    assert sorted(parts["test"])[:4] == [39, 76, 115, 129]  # users rely on this in every release
    grown = members(StreamingDataset(write_numbers(tmp_path / "b", [500, 500, 9]), shuffle=True, seed=4))
    assert {name: part & set(range(1000)) for name, part in grown.items()} == parts
    assert members(StreamingDataset(tmp_path / "a"), seed=1) != parts


def test_a_split_comes_before_the_transform_and_covers_a_mix(tmp_path):
    called = []
    a = StreamingDataset(write_numbers(tmp_path / "a", [200]), transform=lambda n: called.append(n) or n)
    held_out = members(a)["test"]
    called.clear()
    assert set(a.split(SHARES)["test"]) == set(called) == held_out
    blend = mix({a: 1, StreamingDataset(write_numbers(tmp_path / "b", [200], 1000)): 1}, until="forever")
    assert {n for n in take(blend.split(SHARES)["test"], 100) if n < 1000} == held_out


def test_a_split_by_microshard_has_a_length_and_fetches_only_its_share(store):
    url = write_shards(store, [250] * 4, size=10)
    shardscope.index(url, target_bytes="5KB")
    dataset = StreamingDataset(url, transform=number_of, shuffle=True)
    parts, before = dataset.split({"train": 0.99, "validation": 0.01}, by="microshard"), store.counts()
    validation = list(parts["validation"])
    assert (store.counts() - before).bytes_sent < 0.02 * 1000 * 2048
    assert len(validation) == len(parts["validation"]) in range(7, 14)
    assert sorted([*validation, *parts["train"]]) == list(range(1000))


@pytest.mark.parametrize("by", ["sample", "microshard"])
def test_a_part_resumes_and_refuses_the_state_of_another(tmp_path, by):
    parts = StreamingDataset(write_numbers(tmp_path, [400]), shuffle=True).split(SHARES, by=by)
    loader = loader_of(parts["train"])
    whole = list(loader_of(parts["train"]))
    loader.set_epoch(0)
    head, state = take(loader, 5), stored(loader)
    assert head + list(loader_of(parts["train"], state=state)) == whole
    with pytest.raises(ConfigurationError, match="another dataset"):
        loader_of(parts["test"], state=state)


def test_a_split_that_cannot_work_is_refused(tmp_path):
    folder = write_numbers(tmp_path, [30])
    for manifest, shares, by, message in [
        (None, {"train": 0.8, "test": 0.1}, "sample", "add up to 1, not to 0.9"),
        (None, {"train": 0.999, "test": 0.001}, "microshard", "too few for 'test'"),
        (False, SHARES, "microshard", "needs a manifest"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            StreamingDataset(folder, manifest=manifest).split(shares, by=by)
