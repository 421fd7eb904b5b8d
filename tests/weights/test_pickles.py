"""Pickles of every version keep opening.

A file in data/ is never rewritten. It holds {name: (weight, values)}, from `random_weight` of the release that
brought in its version. Formats that came later have a further file.
"""

import pickle
from pathlib import Path

import pytest

from support.errors import refused
from support.exports import assert_values
from support.weights import FORMATS, random_weight

DATA = Path(__file__).parent / "data"


def read_stored(version):
    files = [pickle.loads(path.read_bytes()) for path in DATA.glob(f"version{version}*.pickle")]
    return {name: pair for file in files for name, pair in file.items()}


@pytest.mark.parametrize("version", [1])
def test_stored_pickles(version):
    stored = read_stored(version)
    assert len(stored) >= 40
    for name, (weight, values) in stored.items():
        assert weight.format == name.partition("-")[0]
        assert_values(weight, values)


def test_the_version_that_is_written_has_a_stored_pickle_of_every_format():
    _, (version, _) = random_weight("nvfp4", 1, 16)[0].__reduce__()
    stored = read_stored(version)
    assert {name.partition("-")[0] for name in FORMATS} <= {weight.format for weight, _ in stored.values()}


def test_a_pickle_from_a_later_release():
    rebuild, (version, export) = random_weight("nvfp4", 1, 16)[0].__reduce__()
    with refused(f"has version {version + 1}, but this nybble reads {version}"):
        rebuild(version + 1, export)
