import random

import numpy as np
import pytest
import torch

from shardwise._utils import rng

DRAWS = {
    "torch": (torch.Generator(), lambda generator: torch.rand((), generator=generator).item()),
    "python": (random, lambda generator: generator.random()),
    "own python": (random.Random(0), lambda generator: generator.random()),
    "numpy": (np.random, lambda generator: generator.random()),
    "own numpy": (np.random.default_rng(0), lambda generator: generator.random()),
    "legacy numpy": (np.random.RandomState(0), lambda generator: generator.random()),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_snapshot_sees_a_draw_and_undoes_it(name):
    generator, draw = DRAWS[name]
    snapshot = rng.RngSnapshot(filter(rng.is_generator, [generator, random.SystemRandom(), "text"]))
    assert snapshot.moved() == []
    first = draw(generator)
    assert snapshot.moved() == [generator]
    snapshot.restore()
    assert draw(generator) == first


def test_a_fork_draws_from_its_seed_and_restores_after_an_error():
    generators = [rng.cpu_generator(), *rng.PYTHON_AND_NUMPY]
    before, drawn = rng.RngSnapshot(generators), []

    @rng.fork(generators, seed=7)
    def fail():
        drawn.extend([torch.rand(()).item(), random.random(), np.random.random()])
        raise KeyError

    with pytest.raises(KeyError):
        fail()
    expected = torch.rand((), generator=torch.Generator().manual_seed(7)).item()
    assert drawn == [expected, random.Random(7).random(), np.random.RandomState(7).random()]
    assert before.moved() == []
