"""States that are damaged or of other data are refused, and never repeat, spin or fail raw."""

import copy
import shutil

import numpy as np
import pytest

from shardscope import ConfigurationError, StreamingDataset, mix
from tests.pipeline.support import loader_of, stored, take, write_numbers

NONSENSE = (None, -1, "x", 1.5, [], {}, [None], 10**30)
KINDS = {
    "manifest": lambda folder: StreamingDataset(folder, shuffle=True),
    "no manifest": lambda folder: StreamingDataset(folder, shuffle=True, manifest=False),
    "stages": lambda folder: StreamingDataset(folder, block_bytes=2000).filter(bool),
    "endless": lambda folder: mix(
        {StreamingDataset(folder, manifest=False): 1}, until="forever", block_bytes=2000
    ).filter(bool),
}


def paths_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from paths_in(value[key], (*path, key))


@pytest.mark.parametrize("kind", KINDS)
def test_nonsense_anywhere_in_a_state_is_our_error_or_changes_nothing(tmp_path, kind):
    dataset = KINDS[kind](write_numbers(tmp_path, [12, 12]))
    loader = loader_of(dataset)
    take(loader, 2)
    state = stored(loader)
    rest, refused = take(loader_of(dataset, state=state), 3), 0
    for *path, last in list(paths_in(state))[1:]:
        for value in NONSENSE:
            holder = damaged = copy.deepcopy(state)
            for key in path:
                holder = holder[key]
            holder[last] = value
            try:
                loader.load_state_dict(damaged)
            except ConfigurationError:
                refused += 1
            else:
                assert take(loader, 3) == rest, (path, last, value)
    assert refused > 100


def test_a_state_of_other_data_with_the_same_names_and_sizes_is_refused_and_a_copy_is_not(tmp_path):
    def loader(name, state=None):
        return loader_of(StreamingDataset(tmp_path / name, sequence_length=10), state=state)

    for name, token in (("english", 1), ("code", 2)):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "0.npy", np.full(1000, token, "uint16"))
    shutil.copytree(tmp_path / "english", tmp_path / "copy")
    take(running := loader("english"), 4)
    state = stored(running)
    assert len(list(loader("copy", state))) == 30
    with pytest.raises(ConfigurationError, match=r"same names and sizes .* but other content"):
        loader("code", state)
    del state["fingerprints"]  # as in a state of the first release
    assert len(list(loader("copy", state))) == 30
