"""Saving, resuming and loading the best model."""

import dataclasses
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from tests.crew import Crew, on
from tests.hf import scripts
from tests.hf.scripts import Job
from tests.hf.test_trainers import TOLERANCE, assert_same

pytestmark = pytest.mark.slow

SAVING = {"save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch", "optim_args": None}
SAVING |= {"learning_rate": 0.01, "adam_epsilon": 1e-4, "warmup_steps": 1}


@pytest.fixture(scope="module")
def three():
    yield (crew := Crew("shm", 3))
    crew.stop()


def without_totals(outcome):
    """What the stock classes count from the start of the process, and not of the training."""
    logs = [
        {k: v for k, v in each.items() if not k.endswith(("num_tokens", "train_loss"))}
        for each in outcome["logs"]
    ]
    return outcome | {"logs": logs}


@on(["shm"], [2])
@pytest.mark.parametrize(
    ("script", "options", "resumed"),
    [
        pytest.param(
            scripts.causal, {"global_batch_size": 4}, {"global_batch_size": 4}, marks=pytest.mark.full
        ),
        (scripts.sft_with_lora, {}, {}),
        pytest.param(scripts.sft, {"strategy": "tp=2"}, {"strategy": "ddp"}, marks=pytest.mark.full),
    ],
)
def test_resumed_on_three_ranks_it_equals_an_unbroken_run(crew, three, base, script, options, resumed):
    """Step 2 is in the middle of the first epoch, and step 4 at its end."""
    expected = script(Job(base / "one", None, 4, SAVING))
    crew.run(scripts.on_ranks, script, job := Job(base / "many", options, 2, SAVING))
    for resume in ("checkpoint-4", True):
        again = dataclasses.replace(job, options=resumed, resume=resume)
        for step in (4, 6, 8) if resume is True else ():
            (job.folder / f"output/checkpoint-{step}/trainer_state.json").unlink()  # Its save was cut off.
        for outcome, _ in three.run(scripts.on_ranks, script, again):
            assert_same(without_totals(outcome), without_totals(expected))


@on(["shm"], [2])
def test_it_resumes_from_the_stock_trainers_checkpoint(crew, base):
    expected = scripts.causal(Job(base / "one", None, 4, SAVING))
    shutil.copytree(base / "one", base / "many")
    for outcome, _ in crew.run(
        scripts.on_ranks, scripts.causal, Job(base / "many", {}, 2, SAVING, "checkpoint-2")
    ):
        assert_same(without_totals(outcome), without_totals(expected))


def keeping_the_best(job, script):
    """The highest loss is the first, so the best model is not the last."""
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    outcome = script(job := dataclasses.replace(job, arguments=SAVING | best | {"save_total_limit": 2}))
    job.trainer.save_model(str(job.folder / "saved"))
    job.trainer.model.save_pretrained(job.folder / "pretrained")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(job.folder / "pretrained")
    return outcome | {"loaded": loaded.state_dict()}


@on(["shm"], [2])
@pytest.mark.parametrize("script", [scripts.causal, scripts.sft_with_lora])
def test_the_files_are_the_stock_trainers(crew, base, script):
    expected = keeping_the_best(Job(base / "one"), script)
    for outcome, _ in crew.run(
        scripts.on_ranks, lambda job: keeping_the_best(job, script), Job(base / "many", {}, 2)
    ):
        assert_same(outcome, expected)
    stock, ours = ({str(p.relative_to(base / n)) for p in (base / n).rglob("*")} for n in ("one", "many"))
    assert {name.rpartition("/")[2] for name in stock - ours} <= {"optimizer.pt", "scheduler.pt", "README.md"}
    assert {name for name in ours if name.count("/") == 1 and "checkpoint" in name} <= stock
    for name in (each for each in stock if each.endswith(".safetensors")):
        found, wanted = (safetensors.torch.load_file(base / each / name) for each in ("many", "one"))
        torch.testing.assert_close(found, wanted, **TOLERANCE)
    assert (
        torch.load(base / "many/saved/training_args.bin", weights_only=False).per_device_train_batch_size == 2
    )


class OwnSave(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        if self.args.should_save:
            torch.save(self.model.state_dict(), f"{self.args.output_dir}/own.pt")


def saving_its_own_way(job):
    outcome = scripts.causal(job, trainer_class=OwnSave)
    job.trainer.save_model()
    return outcome


@on(["shm"], [2])
def test_a_subclass_that_saves_in_its_own_way_gets_whole_weights(crew, base):
    (outcome, _), _ = crew.run(
        scripts.on_ranks, saving_its_own_way, Job(base / "many", {}, 2, {"max_steps": 1})
    )
    torch.testing.assert_close(torch.load(base / "many/output/own.pt"), outcome["weights"], rtol=0, atol=0)


def merged(job):
    scripts.sft_with_lora(job)
    job.trainer.model.merge_and_unload().save_pretrained(job.folder / "merged")
    return transformers.AutoModelForCausalLM.from_pretrained(job.folder / "merged").state_dict()


@on(["shm"], [2])
def test_a_merged_adapter_is_saved(crew, base):
    expected = merged(Job(base / "one", arguments={"max_steps": 2}))
    for weights, _ in crew.run(scripts.on_ranks, merged, Job(base / "many", {}, 2, {"max_steps": 2})):
        torch.testing.assert_close(weights, expected, **TOLERANCE)
