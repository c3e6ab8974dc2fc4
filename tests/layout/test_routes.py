import math
import random

import numpy as np
import pytest

from shardwise.layout import Mesh, Move, Partial, Shard, redistribution
from shardwise.layout.placement import fits, local_shape
from shardwise.layout.routes import Layouts, Routes


def price(move, axis, elements):
    return (1 + axis) * elements + 3 * list(Move).index(move)


@pytest.mark.parametrize("seed", range(24))
def test_routes_have_the_prices_of_redistributions(seed):
    rng = random.Random(seed)
    sizes = tuple(rng.choice([1, 2, 2, 3, 4]) for _ in range(1 + seed % 3))
    mesh = Mesh(tuple("xyz"[: len(sizes)]), sizes)
    shape = tuple(rng.choice([1, 5, 6, 12, 18, 24]) for _ in range(rng.randint(1, 2)))
    extras = [Shard(0, block=2), Shard(0, groups=3), Shard(len(shape) - 1, block=3), Partial("max")]
    layouts = Layouts(shape, rng.sample(extras, 2), mesh)
    routes = Routes(layouts, price)
    possible = np.flatnonzero(~np.isnan(layouts.elements)).tolist()
    assert possible == [n for n in range(len(layouts.elements)) if fits(shape, layouts[n], mesh)]
    for _ in range(30):
        source, target = rng.choices(possible, k=2)
        assert layouts.number(layouts[source]) == source
        assert layouts.elements[source] == math.prod(local_shape(shape, layouts[source], mesh, 0))
        steps = redistribution(shape, layouts[source], layouts[target], mesh, price)
        total = sum(price(step.move, step.axis, step.elements) for step in steps if not step.move.is_local)
        assert routes.prices(source)[target] == total, (shape, mesh, layouts[source], layouts[target])
