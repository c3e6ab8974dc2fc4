import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings
from torch.utils.data import IterableDataset

import shardwise as sw
from shardwise.data.batches import DatasetBatches

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def shared(name):
    path = Path(__file__).parents[3] / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}")
    return path


def batches(dataset, batch_size, comm=None, **options):
    defaults = {"shuffle": False, "seed": 0, "drop_last": False, "collate_fn": None, "sharded": False}
    defaults |= {
        "on_error": "raise",
        "workers": None,
        "device": torch.device("cpu"),
        "on_split": lambda _: None,
    }
    return DatasetBatches(
        dataset, batch_size, comm=comm or SimpleNamespace(rank=0, world_size=1), **defaults | options
    )


def on_ranks(count, fn):
    return sw.spawn(fn, count, "threads", timeout=60)


def lists(source):
    return [batch.tolist() for batch in source]


def joined(shares):
    """The global batches, from each rank's list of its own."""
    return [[row for share in step for row in share] for step in zip(*shares, strict=True)]


def saved(source):
    return json.loads(json.dumps(source.state_dict()))


def errors_on(count, fn):
    """The message of the error that each rank must raise."""

    def catch(comm):
        with pytest.raises(sw.ShardwiseError) as caught:
            fn(comm)
        return str(caught.value)

    return on_ranks(count, catch)


def resumed_on_other_ranks(dataset, show):
    """`show` of each batch of an epoch that begins on 2 ranks and ends on 3, and of one on a single rank."""

    def leg(comm, state, steps):
        with sw.distribute(torch.nn.Linear(1, 1), strategy="ddp") as run:
            source = run.batches(dataset, 4, shuffle=True)
            if state:
                source.load_state_dict(state)
            return [show(run, batch) for batch in itertools.islice(source, steps)], saved(source)

    first, state = on_ranks(2, lambda comm: leg(comm, None, 2))[0]
    rest, _ = on_ranks(3, lambda comm: leg(comm, state, None))[0]
    assert rest
    return first + rest, on_ranks(1, lambda comm: leg(comm, None, None))[0][0]
