"""Endless mixes, mixtures that change, and the way to any step and any sample."""

import json
import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardscope
from shardscope import ConfigurationError, Origin, StreamingDataset, merge_states, mix
from tests.pipeline.support import flat, loader_of, stored, take, with_states, write_numbers
from tests.support.shards import number_of, write_shards

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

SIZES = {"a": 60, "b": 24, "c": 10}
FIRST = {"a": 0, "b": 1000, "c": 2000}


@pytest.fixture(params=[None, False], ids=["manifest", "no manifest"])
def blend(request, tmp_path):
    for name, size in SIZES.items():
        write_numbers(tmp_path / name, [size // 2] * 2, FIRST[name])

    def blend(weights, **options):
        reading = {"shuffle": True, "shuffle_bytes": 4000, "manifest": request.param}
        parts = {StreamingDataset(tmp_path / name, **reading): weight for name, weight in weights.items()}
        return mix(parts, until="forever", **options)

    return blend


def of(name, numbers):
    return [n for n in numbers if n // 1000 == FIRST[name] // 1000]


def test_each_source_has_its_share_and_is_read_whole_before_any_of_it_repeats(blend):
    seen = flat(take(loader_of(blend({"a": 70, "b": 25, "c": 5}), 10), 60))
    assert seen == flat(take(loader_of(blend({"c": 0.05, "b": 0.25, "a": 0.7}), 10), 60))
    for name, share in (("a", 420), ("b", 150), ("c", 30)):
        own, size = of(name, seen), SIZES[name]
        assert abs(len(own) - share) <= 2
        laps = [own[start : start + size] for start in range(0, len(own) - size + 1, size)]
        assert {len(set(lap)) for lap in laps} == {size} and laps[0] != laps[1]


@pytest.mark.parametrize("stage", ["none", "map", "map_batches"])
def test_the_sources_go_on_where_they_were_whatever_becomes_of_the_mixture(blend, logged, stage):
    def staged(weights):
        dataset = blend(weights, block_bytes=20_000)
        return {"none": dataset, "map": dataset.map(int), "map_batches": dataset.map_batches(list, 5)}[stage]

    seen, state = [], None
    # With stages after the mix, a source passes through weight 0 on its way out.
    for weights in (
        {"a": 1, "b": 1},
        {"a": 1, "b": 3, "c": 1},
        {"a": 1, "b": 0, "c": 1},
        {"a": 1, "c": 2},
        {"b": 5, "c": 1},
    ):
        hard_removal = "a" not in weights and stage == "map_batches"
        loader = loader_of(staged(weights | {"a": 0} if hard_removal else weights), 7, state=state)
        batches, states = with_states(loader, 13)
        assert take(loader_of(loader.dataset, 7, state=states[1]), 12) == batches[1:]
        assert {n // 1000 for n in flat(batches[10:])} == {
            FIRST[name] // 1000 for name in weights if weights[name]
        }
        seen, state = seen + flat(batches), states[-1]
    for name in SIZES:
        assert of(name, seen) == take(blend({name: 1}), len(of(name, seen)))
    logged("b: 0 to removed")


def test_removing_a_source_leaves_the_others_where_they_were(blend):
    loader = loader_of(blend({"a": 1, "b": 1}).filter(lambda n: True), 5)
    before = of("a", flat(take(loader, 2)))
    after = flat(take(loader_of(blend({"a": 1}).filter(lambda n: True), 5, state=stored(loader)), 11))
    assert sorted(before + after) == list(range(60))


def test_a_source_that_a_stage_holds_leaves_through_weight_0_and_nothing_is_lost_or_repeated(blend):
    def held(weights, state=None):
        return loader_of(blend(weights, block_bytes=2000).flat_map(lambda n: [n, n]), 5, state=state)

    seen = flat(take(first := held({"a": 1, "b": 1}), 3))
    with pytest.raises(ConfigurationError, match="with that source at weight 0"):
        held({"a": 1}, stored(first))
    seen += flat(take(second := held({"a": 1, "b": 0}, stored(first)), 8))
    seen += flat(take(held({"a": 1}, stored(second)), 8))
    counts = Counter(of("a", seen))
    assert max(counts.values()) == 2
    assert {counts[n] for n in take(blend({"a": 1}), 25)} == {2}


def test_a_source_that_has_changed_under_its_name_is_refused(blend, tmp_path):
    loader = loader_of(blend({"a": 1, "b": 1}))
    take(loader, 2)
    others = {StreamingDataset(tmp_path / "c", name="a"): 1}
    with pytest.raises(ConfigurationError, match=r"source 'a' is not what it was.*another name="):
        loader_of(mix(others, until="forever"), state=stored(loader))
    with pytest.raises(ConfigurationError, match="2 are called 'a'"):
        mix(others | {StreamingDataset(tmp_path / "a"): 1}, until="forever")


@pytest.mark.parametrize("indexed", [True, False])
def test_a_source_that_has_moved_does_not_start_again_unasked(tmp_path, indexed):
    def loader(folder, state=None, **options):
        other = StreamingDataset(tmp_path / "other")
        blend = mix({StreamingDataset(tmp_path / folder, **options): 1, other: 1}, until="forever")
        return loader_of(blend, 10, state=state)

    write_numbers(tmp_path / "old", [40], 10, indexed)
    write_numbers(tmp_path / "alike", [40], 50, indexed)  # in its names and sizes
    write_numbers(tmp_path / "other", [40], 1000)
    take(first := loader("old"), 2)
    state, coming = stored(first), take(first, 2)
    (tmp_path / "old").rename(tmp_path / "new")
    with pytest.raises(ConfigurationError, match="pass name='old'" if indexed else "its earlier place"):
        loader("new", state)
    if indexed:
        assert take(loader("new", state, name="old"), 2) == coming
    assert min(take(loader("new", state, name="new"), 1)[0]) == 10
    assert min(take(loader("alike", state), 1)[0]) == 50


def test_mixes_nest(blend, tmp_path):
    a, b, c = (StreamingDataset(tmp_path / name) for name in SIZES)
    for inner in (blend({"a": 1, "b": 1}, name="inner"), mix({a: 1, b: 1}, name="inner")):
        batches, states = with_states(loader_of(nested := mix({inner: 4, c: 1}, until="forever"), 10), 10)
        assert Counter(n // 1000 for n in flat(batches)) == {0: 40, 1: 40, 2: 20}
        assert take(loader_of(nested, 10, state=states[7]), 3) == batches[7:]
    assert set(mix({mix({b: 1, c: 1}, until="all"): 1, a: 1}, until="all")) >= {
        *range(60),
        *range(1000, 1024),
    }


def test_packing_before_the_mix_makes_weights_shares_of_tokens(tmp_path):
    folder = write_numbers(tmp_path, [50])
    short, long = (
        StreamingDataset(folder, name=str(n)).map(lambda _, n=n: [n] * n).pack(32) for n in (2, 40)
    )
    tokens = Counter(
        flat(pack["input_ids"].tolist() for pack in take(mix({short: 1, long: 1}, until="forever"), 6))
    )
    assert tokens == {2: 96, 40: 96}


def test_an_endless_dataset_that_gives_nothing_says_so(tmp_path, logged):
    with pytest.raises(ConfigurationError, match="gives nothing"):
        next(iter(StreamingDataset(write_numbers(tmp_path / "few", [9])).filter(lambda n: False).repeat()))
    many = StreamingDataset(write_numbers(tmp_path / "many", [11_000], indexed=False))
    next(iter(many.repeat().filter(lambda n: n > 10_900)))
    logged("has kept none of its first 10,000 samples")
    next(iter(many.repeat().map(lambda n: [1] * (n > 10_900)).pack(4)))
    logged("stage=pack")


def test_sources_of_one_size_draw_differently(tmp_path):
    folder = write_numbers(tmp_path, [20])
    a, b = (StreamingDataset(folder, name=name).map(lambda _: random.random()) for name in "ab")
    assert len(set(take(mix({a: 1, b: 1}, until="forever"), 40))) == 40


def test_a_random_stage_keeps_its_place_when_a_source_is_added_beside_a_nested_mix(tmp_path):
    a, b, c = (
        StreamingDataset(write_numbers(tmp_path / name, [300], FIRST[name], indexed=False)) for name in "abc"
    )
    inner = mix({a: 1}, until="forever")

    def sampled(weights):
        return mix(weights, until="forever", block_bytes=10**6).map_batches(
            lambda numbers: [(n, random.random()) for n in numbers], 50
        )

    unbroken = flat(take(loader_of(sampled({inner: 1, b: 1}), 2), 4))
    loader = loader_of(sampled({inner: 1, b: 1}), 2)
    before = flat(take(loader, 2))
    after = flat(take(loader_of(sampled({inner: 1, b: 1, c: 1}), 2, state=stored(loader)), 2))
    assert before + after == unbroken  # the open call is replayed as it was mixed


def test_a_source_with_fewer_samples_than_partitions_still_has_its_share(tmp_path):
    few, many = (StreamingDataset(write_numbers(tmp_path / str(n), [n], 1000 * n)) for n in (2, 40))
    seen = flat(take(loader_of(mix({few: 1, many: 1}, until="forever", partitions=8), 2), 16))
    assert Counter(n // 1000 for n in seen) == {2: 16, 40: 16}


@pytest.mark.parametrize("kind", ["plain", "mix", "partitions"])
def test_seek_goes_to_a_step_without_reading_what_came_before(store, kind):
    urls = [write_shards(store, [60] * 2, first=1000 * n, folder=f"s3://bucket/{n}/") for n in range(2)]
    for url in urls:
        shardscope.index(url, target_bytes="5KB")

    def loader():
        options = {
            "shuffle": True,
            "shuffle_bytes": "10KB",
            "read_ahead": shardscope.ReadAhead(budget_bytes=1),
        }
        a, b = (
            StreamingDataset(url, transform=lambda s: (number_of(s), random.random()), **options)
            for url in urls
        )
        blended = mix({a: 2, b: 1}, until="forever", partitions=2 if kind == "partitions" else None)
        return loader_of(a if kind == "plain" else blended.map(lambda s: (*s, random.random())), 4)

    last = 29 if kind == "plain" else 90
    whole, sought = take(loader(), last + 1), loader()
    for step in (last - 7, 3, last):
        before = store.counts()
        sought.seek(step)
        assert (store.counts() - before).requests == 0
        assert stored(sought)["batches"] == step
        assert take(sought, 1) == whole[step : step + 1]
    if kind == "plain":
        with pytest.raises(ConfigurationError, match="which has 30 batches"):
            sought.seek(31)


def test_seek_runs_forward_where_counts_are_not_known_and_says_so(blend, logged):
    dataset = blend({"a": 1, "b": 1}, block_bytes=3000).filter(lambda n: n % 3)
    batches, states = with_states(loader_of(dataset), 20)
    loader = loader_of(dataset, state=states[10])
    loader.seek(14)
    assert take(loader, 6) == batches[14:]
    logged("batches=4")


@pytest.mark.parametrize("manifest", [None, False])
@pytest.mark.parametrize("workers", [0, 2])
def test_origins_lead_back_to_each_sample_through_any_stages(tmp_path, manifest, workers):
    shardscope.index(write_shards(tmp_path / "tars", [20, 20], size=10), target_bytes="5KB")
    (tmp_path / "rows").mkdir()
    pq.write_table(pa.table({"cls": range(100, 130)}), tmp_path / "rows/0.parquet", row_group_size=7)
    tars = StreamingDataset(tmp_path / "tars", shuffle=True, shuffle_bytes="20KB", manifest=manifest)
    blended = mix(
        {tars: 1, StreamingDataset(tmp_path / "rows", shuffle=True): 1}, until="forever", block_bytes=30_000
    )
    numbers = blended.map(lambda sample: int(sample["cls"]))
    packed = numbers.map(lambda n: [n, n]).pack(4).map(lambda pack: pack["input_ids"][::2].tolist())
    for dataset, size in (
        (numbers.map(lambda n: [n]), 5),
        (packed, 2),
        (numbers.map(lambda n: [n]).bucket(len, 4), 1),
    ):
        loader = loader_of(dataset, size, workers)
        for batch in take(loader, 3)[-1:]:
            origins = json.loads(json.dumps(loader.origins()))
            assert [[int(dataset.get(origin)["cls"]) for origin in row] for row in origins] == batch
    loader = loader_of(StreamingDataset(tmp_path / "tars", manifest=manifest), 27)
    take(loader, 1)
    assert loader.origins()[26] == [
        Origin("tars", f"{tmp_path}/tars/001.tar", 6 if manifest is None else None, "00026")
    ]
    assert (
        tars.get(26)["cls"] == tars.get("00026")["cls"] == tars.get("00026", shard="001.tar")["cls"] == b"26"
    )


def test_get_reads_no_more_than_a_microshard(store):
    url = write_shards(store, [100, 100])
    shardscope.index(url, target_bytes="20KB")
    loader = loader_of(StreamingDataset(url, shuffle=True), 5)
    (batch,) = take(loader, 1)
    before = store.counts()
    assert loader.dataset.get(loader.origins()[3][0]) == batch[3]
    assert (store.counts() - before).bytes_sent < 30_000


def test_fixed_partitions_may_change_at_a_resume_and_must_fit_the_ranks(tmp_path):
    folder = write_numbers(tmp_path, [20, 20])
    loader = loader_of(StreamingDataset(folder, partitions=4))
    take(loader, 2)
    assert merge_states([stored(loader)]) == stored(loader)
    rest = flat(loader_of(StreamingDataset(folder, partitions=2), 2, state=stored(loader)))
    assert sorted(rest) == [*range(3, 10), *range(13, 40)]
    for build, message in [
        (lambda: StreamingDataset(folder, partitions=4, rank=0, world_size=3), "3 ranks do not divide"),
        (lambda: mix({StreamingDataset(folder, partitions=4): 1}), "outermost"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            build()


def test_a_source_with_one_output_feeds_every_partition(tmp_path):
    dataset = StreamingDataset(write_numbers(tmp_path, [40]), shuffle=True, partitions=8)
    assert take(loader_of(dataset.filter(lambda n: n == 7).repeat(), 2), 16) == [[7, 7]] * 16
