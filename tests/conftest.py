import os
import tempfile

import pytest
import torch

from tests import collector, tiers
from tests.crew import Crew
from tests.launch.jobs import Shell

torch.set_num_threads(1)  # The models are tiny, and the ranks need the cores.

_CACHE = tempfile.TemporaryDirectory()  # No test may see a real calibration, or an earlier run's plans.
os.environ["SHARDWISE_CACHE"] = _CACHE.name
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is built.
# As it is imported, bitsandbytes would ask the Hub for a kernel, and torchao would report its CUDA libraries.
os.environ["LOCAL_KERNELS"] = f"kernels-community/quantization-bitsandbytes={_CACHE.name}/none"
os.environ["TORCHAO_FORCE_SKIP_LOADING_SO_FILES"] = "1"
collector.speed_up_new_processes()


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


def pytest_runtest_setup():
    collector.freeze_imports()


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    tiers.assign(items)  # Before pytest selects by marks.
    yield
    items.sort(key=tiers.crew_of)  # The tests of each crew come together, so that it starts once.
