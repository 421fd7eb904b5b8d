"""A plugin for `pytest -n 2 --dist loadgroup`: one worker takes all tests of the emulator, so only it compiles that."""

import pytest


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if "emulated_tiers" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("emulator"))
