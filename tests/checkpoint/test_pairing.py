"""Of several saved optimizers of the same parameters, each resumes from its own."""

import contextlib

import pytest
import torch
from torch import nn

import shardwise as sw
from tests.checkpoint.legs import edited_manifest, on_threads

OLD, NEW, FRESH = (0.5, 2), (0.25, 3), (1.0, 0)
"""An optimizer's learning rate and count of steps."""


def adamw(model, lr=1.0):
    return torch.optim.AdamW(model.parameters(), lr=lr)


@contextlib.contextmanager
def start(lr=1.0):
    torch.manual_seed(0)
    model = nn.Linear(2, 4)
    optimizer = adamw(model, lr)
    with sw.distribute(model, optimizer, "zero3", timeout=60) as run:
        yield run, model, optimizer


def train(run, steps, *optimizers):
    for _ in range(steps):
        run.backward(lambda model, x: model(x).square().mean(), torch.ones(2, 2))
        for optimizer in optimizers:
            optimizer.step()
        optimizers[0].zero_grad()


def progress(optimizer):
    steps = [int(state["step"]) for state in optimizer.state.values()]
    return optimizer.param_groups[0]["lr"], max(steps, default=0)


def save_two(folder, state_of=lambda old, new: {}, *, together=False):
    """The new optimizer replaces the old one, or steps beside it."""
    with start(OLD[0]) as (run, model, old):
        new = adamw(model, NEW[0])
        if together:
            train(run, 1, new)
            train(run, 2, old, new)
        else:
            train(run, 2, old)
            train(run, 3, new)
        run.save(folder, state_of(old, new))


@pytest.mark.parametrize("keys", [["optimizer"], []])
def test_one_optimizer_resumes_from_the_one_that_replaced_the_first(tmp_path, keys):
    def script(_):
        save_two(tmp_path, lambda old, new: dict.fromkeys(keys, new))
        with start() as (run, model, optimizer):
            run.load(tmp_path, dict.fromkeys(keys, optimizer))
            assert progress(optimizer) == NEW
            train(run, 1, optimizer)
            train(run, 1, third := adamw(model))
            assert progress(third) == (1.0, 1)

    on_threads(2, script)


def test_a_replacement_that_is_built_after_the_load_does_not_start_afresh_in_silence(tmp_path):
    save_two(tmp_path)
    with start() as (run, model, _):
        run.load(tmp_path)
        with pytest.raises(sw.CheckpointError, match=r"run\.load did not know"):
            train(run, 1, adamw(model))


@pytest.mark.parametrize("together", [False, True])
def test_keys_decide_whatever_the_order(tmp_path, together):
    save_two(tmp_path, lambda old, new: {"old": old, "new": new}, together=together)
    with start() as (run, model, first):
        run.load(tmp_path, {"new": first, "old": (second := adamw(model))})

    assert (progress(first), progress(second)) == (NEW, OLD)


def test_a_scheduler_names_its_optimizer(tmp_path):
    def state_of(*optimizers):
        return {"scheduler": torch.optim.lr_scheduler.StepLR(optimizers[-1], 10)}

    save_two(tmp_path, state_of, together=True)
    with start() as (run, _, optimizer):
        run.load(tmp_path, state_of(optimizer))

    assert progress(optimizer) == NEW


def test_a_wrapper_and_the_optimizer_inside_it_each_get_their_own(tmp_path):
    with start(OLD[0]) as (run, model, inner):
        wrapper = torch.optim.SGD(model.parameters(), lr=NEW[0])
        wrapper.optimizer = inner
        run.save(tmp_path, {"optimizer": wrapper})
        inner.param_groups[0]["lr"] = wrapper.param_groups[0]["lr"] = 1.0
        run.load(tmp_path, {"optimizer": wrapper})

    assert (progress(inner), progress(wrapper)) == ((OLD[0], 0), (NEW[0], 0))


def test_a_key_that_was_another_kind_of_optimizer_is_refused(tmp_path):
    with start() as (run, model, optimizer):
        run.save(tmp_path, {"optimizer": torch.optim.SGD(model.parameters())})
        with pytest.raises(sw.CheckpointError, match="saved with SGD, and this run has AdamW"):
            run.load(tmp_path, {"optimizer": optimizer})


@pytest.mark.parametrize("together", [False, True])
def test_a_script_that_rebuilds_both_gets_both(tmp_path, together):
    save_two(tmp_path, together=together)
    with start() as (run, model, old):
        run.load(tmp_path, {"optimizer": (new := adamw(model))})

    assert (progress(old), progress(new)) == (OLD, NEW)


def test_an_optimizer_stays_replaced_through_a_restart(tmp_path):
    save_two(tmp_path)
    with start() as (run, model, _):
        run.load(tmp_path, {"optimizer": (new := adamw(model))})
        run.save(tmp_path, {"optimizer": new})
    with start() as (run, _, optimizer):
        run.load(tmp_path)

    assert progress(optimizer) == NEW


def test_one_optimizer_without_a_key_is_refused_two_that_were_both_in_use(tmp_path):
    def script(_):
        save_two(tmp_path, lambda old, new: {"fast": new}, together=True)
        with start() as (run, _, optimizer):
            with pytest.raises(sw.CheckpointError, match=r"2 AdamW .* unclear .* Build all 2.*'fast'"):
                run.load(tmp_path)
            assert progress(optimizer) == FRESH

    on_threads(2, script)


def test_a_checkpoint_that_records_no_keys_needs_both_in_order(tmp_path):
    save_two(tmp_path, lambda old, new: {"old": old, "new": new})
    with edited_manifest(tmp_path / "save-000001") as contents:
        for saved in contents["values"]["optimizers"]:
            del saved["keys"], saved["replaced"]
    with start() as (run, model, old):
        with pytest.raises(sw.CheckpointError, match="Build all 2"):
            run.load(tmp_path, {"new": old})
        with pytest.warns(sw.ShardwiseWarning, match="loaded in that order"):
            run.load(tmp_path, {"old": old, "new": (new := adamw(model))})

    assert (progress(old), progress(new)) == (OLD, NEW)
