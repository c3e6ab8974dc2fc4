import os
import tempfile

import pytest
import torch

from tests.crew import Crew
from tests.launch.jobs import Shell

QUICK_CREWS = {("shm", 2), ("gloo", 3)}
"""Starting processes takes seconds, so the tests on any other crew of them are slow."""

torch.set_num_threads(1)  # The models are tiny, and the ranks need the cores.

_CACHE = tempfile.TemporaryDirectory()  # No test may see a real calibration, or an earlier run's plans.
os.environ["SHARDWISE_CACHE"] = _CACHE.name


@pytest.fixture(scope="session")
def _crews():
    """The crew that is up. pytest's own cache drops it after each test that also has plain parameters."""
    crews = {}
    yield crews
    for crew in crews.values():
        crew.stop()


@pytest.fixture
def crew(request, _crews):
    if request.param not in _crews:
        while _crews:
            _crews.popitem()[1].stop()
        _crews[request.param] = Crew(*request.param)
    return _crews[request.param]


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    shell.close()


def _crew_of(item):
    return item.callspec.params.get("crew", ()) if hasattr(item, "callspec") else ()


def pytest_itemcollected(item):
    if (crew := _crew_of(item)) and crew not in QUICK_CREWS and crew[0] != "threads":
        item.add_marker(pytest.mark.slow)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Puts the tests of each crew together, so that it starts once."""
    items.sort(key=_crew_of)
