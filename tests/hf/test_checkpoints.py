"""Saving, resuming and loading the best model."""

import dataclasses
import pickle
import shutil

import pytest
import safetensors.torch
import torch
import transformers

import shardwise as sw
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
        self.accelerator.wait_for_everyone()
        with open(f"{self.args.output_dir}/own.pt", "xb") as file:  # Only one rank may write it.
            torch.save(self.model.state_dict(), file)
        torch.save(self.args, f"{self.args.output_dir}/arguments.pt")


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
    assert torch.load(base / "many/output/arguments.pt", weights_only=False).per_device_train_batch_size == 2


def with_new_tokens(job):
    """A resumed script draws other rows for them, as it would without a seed."""
    import peft

    model = scripts.pretrained(job)
    torch.manual_seed(1 if job.resume else 0)
    model.resize_token_embeddings(len(scripts.WORDS) + 3, mean_resizing=False)
    outcome = scripts.causal(job, peft.get_peft_model(model, scripts.lora()))
    saved = safetensors.torch.load_file(job.folder / "output/checkpoint-4/adapter_model.safetensors")
    return without_totals(outcome) | {"saved": saved}


@on(["shm"], [2])
def test_an_adapters_resized_embeddings_are_saved_and_resumed(crew, base):
    expected = with_new_tokens(Job(base / "one", None, 4, arguments := SAVING | {"max_steps": 4}))
    for resume in (None, "checkpoint-2"):
        for outcome, _ in crew.run(
            scripts.on_ranks, with_new_tokens, Job(base / "many", {}, 2, arguments, resume)
        ):
            assert_same(outcome, expected)


class ScoresByRank(transformers.Trainer):
    """Rank 0 finds the first checkpoint best, and the others the last. It loads that as a subclass may."""

    def evaluation_loop(self, *args, **kwargs):
        output = super().evaluation_loop(*args, **kwargs)
        output.metrics["eval_score"] = self.state.global_step * (-1 if self.args.should_save else 1)
        return output

    def _load_best_model(self):
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def log(self, *args, **kwargs):
        pickle.dumps(self.args)
        super().log(*args, **kwargs)


def scored_by_rank(job):
    return scripts.causal(job, trainer_class=ScoresByRank)


@on(["shm"], [2])
def test_all_ranks_load_the_checkpoint_that_rank_0_finds_best(crew, base):
    best = SAVING | {"max_steps": 4, "load_best_model_at_end": True, "metric_for_best_model": "score"}
    expected = scored_by_rank(Job(base / "one", None, 4, best))
    for outcome, _ in crew.run(scripts.on_ranks, scored_by_rank, Job(base / "many", {}, 2, best)):
        assert_same(outcome, expected)


def saving_on_rank_0(job):
    scripts.causal(job)
    trainer = job.trainer
    call = trainer.save_model if trainer.is_world_process_zero() else trainer._one_process.comm.barrier
    with pytest.raises(sw.CollectiveMismatch) as caught:
        call()
    return getattr(caught.value, "__notes__", [])


@on(["shm"], [2])
def test_a_save_on_one_rank_is_named(crew, base):
    (notes, _), _ = crew.run(scripts.on_ranks, saving_on_rank_0, Job(base / "many", {}, 2, {"max_steps": 1}))
    assert "on every rank" in notes[-1]


@on(["shm"], [2])
def test_kto_refuses_to_resume_with_data_paired_for_another_batch(crew, three, base):
    def resumed(job):
        with pytest.raises(sw.UsageError, match="global_batch_size=4"):
            scripts.kto(dataclasses.replace(job, resume="checkpoint-2"))

    crew.run(scripts.on_ranks, scripts.kto, job := Job(base / "many", {}, 2, SAVING))
    three.run(scripts.on_ranks, resumed, job)


def merged(job):
    scripts.sft_with_lora(job)
    job.trainer.model.merge_and_unload().save_pretrained(job.folder / "merged")
    return transformers.AutoModelForCausalLM.from_pretrained(job.folder / "merged").state_dict()


@on(["shm"], [2])
def test_a_merged_adapter_is_saved(crew, base):
    expected = merged(Job(base / "one", arguments={"max_steps": 2}))
    for weights, _ in crew.run(scripts.on_ranks, merged, Job(base / "many", {}, 2, {"max_steps": 2})):
        torch.testing.assert_close(weights, expected, **TOLERANCE)
