"""Scripts that need what only a real run has: files, streams, its random numbers and its loss scale."""

import contextlib
import io
import itertools
import tempfile
import warnings

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import default_collate

import shardwise as sw
from shardwise.data.sampler import shuffled
from tests.data.helpers import Stream
from tests.hard_cases.habits import faint
from tests.hard_cases.models import Rotating, small
from tests.hard_cases.scripts import begin, fit, poisoned, poisons, share
from tests.training.models import rows, squared_error
from tests.training.parity import adamw, whole


@contextlib.contextmanager
def common_folder():
    with tempfile.TemporaryDirectory() as own, sw.connect() as comm:
        yield comm.exchange(own)[0]
        comm.barrier()


def resuming(at, live_gradients=False):
    """Nine steps of a warm-up, in shuffled epochs of four. The job is started anew after step `at`."""

    def start(world):
        run, _, optimizer = begin(world, optimizer=adamw)
        state = {"schedule": torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=20)}
        if world.strategy:
            state["batches"] = run.batches(rows(24), 6, shuffle=True, seed=5)
        return run, optimizer, state

    def advance(world, run, optimizer, state, steps):
        for step in steps:
            if world.strategy:
                batch = next(iter(state["batches"]))
            else:
                order = shuffled(range(24), 24, 5, step // 4)[step % 4 * 6 :][:6]
                batch = default_collate([rows(24)[index] for index in order])
            optimizer.zero_grad()
            world.note("losses", run.backward(squared_error, batch))
            world.step(optimizer)
            state["schedule"].step()
        if not live_gradients:
            optimizer.zero_grad()

    def script(world):
        run, optimizer, state = start(world)
        advance(world, run, optimizer, state, range(at))
        if world.strategy:
            with common_folder() as folder:
                run.save(folder, state)
                world.forget()
                run, optimizer, state = start(world)
                run.load(folder, state)
        advance(world, run, optimizer, state, range(at, 9))

    return script


def saving_on_rank_0_alone(world):
    """The file holds the whole model, or there is an error with the remedy. The others go on either way."""
    run, model, optimizer = begin(world)
    fit(world, run, optimizer, count=1)
    expected, file = run.full_state_dict(), io.BytesIO()
    if world.rank == 0 and world.strategy in (None, "ddp"):
        torch.save(model.state_dict(), file)
        torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), expected)
    elif world.rank == 0:
        state = model.state_dict()
        with pytest.raises(sw.UsageError, match="full_state_dict"):
            torch.save(state, file)
    fit(world, run, optimizer, count=1)


def built_on_meta(world):
    torch.manual_seed(0)
    if not world.strategy:
        run, _, optimizer = begin(world, Rotating)
    else:
        with tempfile.TemporaryDirectory() as folder:
            save_file(Rotating().state_dict(), path := f"{folder}/model.safetensors")
            with torch.device("meta"):
                model = Rotating()
            run, _, optimizer = begin(world, lambda: model, weights=path)
    fit(world, run, optimizer)


def streams_of_3_and_5_batches(world):
    run, _, optimizer = begin(world)
    streams = [rows(10 if rank else 6, seed=rank) for rank in range(world.size)]
    if world.strategy:
        batches = run.batches(Stream(streams[world.rank]), 2 * world.size, sharded=True)
    else:
        steps = (itertools.chain(*(each[at : at + 2] for each in streams)) for at in range(0, 10, 2))
        batches = map(default_collate, map(list, steps))
    for batch in batches:
        world.note("losses", run.backward(squared_error, batch))
        world.step(optimizer)
        optimizer.zero_grad()


def overflow_in_one_shard(world):
    run, _, optimizer = begin(world, precision="fp16")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for step, batch in enumerate(poisons(run)):
            run.backward(lambda model, batch: poisoned(model, batch) / 64, batch)
            if step != 1:
                world.step(optimizer)
            elif world.strategy:
                optimizer.step()
            optimizer.zero_grad()
    if world.strategy:
        assert run.skipped_steps == sum("skipped" in str(each.message) for each in caught) == 1


def overflow_at_every_step(world):
    run, _, optimizer = begin(world, precision="fp16")
    batch = share(run, rows(6))
    with warnings.catch_warnings(action="ignore"):
        for _ in range(40):
            run.backward(lambda model, batch: faint(model, batch) * torch.inf, batch)
            optimizer.step()


def dropout(world):
    """Has no oracle, since the masks are not torch's. The ranks are compared with each other."""

    def build():
        return nn.Sequential(nn.Linear(5, 64), nn.Dropout(0.5), nn.LayerNorm(64), nn.Linear(64, 5), small())

    run, model, optimizer = begin(world, build)
    fit(world, run, optimizer, count=5)
    outputs = run.predict(lambda model, batch: model(batch[0]), share(run, rows(1) * 12))
    assert len(outputs.unique(dim=0)) == 12, "equal rows must get different masks, on whichever rank"
    # Gathering reads one replica, and would hide drift in the others.
    for parameter in model.parameters():
        own, everything = getattr(parameter, "to_local", parameter.detach)(), whole(parameter)
        assert torch.isin(own, everything).all()
