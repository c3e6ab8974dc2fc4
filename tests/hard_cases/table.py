"""Ordinary things that training scripts do, each of which has broken a well-known library."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import torch

from tests.hard_cases import habits, lifetimes, models, scripts
from tests.training.models import LLAMA, Net, Task, regression, texts
from tests.training.parity import Recipe, adamw

DATA = ("ddp", "zero1", "zero2", "zero3", "dp=2,fsdp=2")
GRAPH = ("tp=*", "pp=*", "auto")
PIPELINE = ("pp=*",)
ALL = DATA + GRAPH
BF16, FP16 = 2**-5, 2**-8


@dataclasses.dataclass(frozen=True)
class Case:
    script: Callable
    """A `Recipe`, or any function of a `World`."""
    strategies: tuple[str, ...] = ALL
    refused: Mapping[tuple[str, ...], str] = dataclasses.field(default_factory=dict)
    """The error that every rank gets, under the strategies that cannot run it."""
    tolerance: float | None = 1e-5
    """None if no plain process gives the same numbers. The ranks must still agree to the bit."""
    plain_loop: bool = False
    """Whether it also runs with `loss.backward()` in place of `run.backward`."""
    ranks: tuple[int, ...] = (2, 3, 4)
    slow: bool = False


def recipe(build, loss=None, *, plain_loop=True, refused=None, **options):
    """The usual loop around an unusual model, loss or optimizer."""
    task = regression(build, loss) if loss else regression(build)
    return Case(Recipe(task, epochs=1, **options), refused=refused or {}, plain_loop=plain_loop and not loss)


def lowered(build, precision, tolerance):
    """The tolerance would let fp32 pass, so the model and the loss both check the type."""
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    task = regression(lambda: models.computing_in(dtype, build()), habits.faint_in(dtype))
    return Case(Recipe(task, epochs=1, options={"precision": precision}), tolerance=tolerance)


def in_three_stages(build, **options):
    task, options = regression(build, count=16), {"micro_batches": 3, **options}
    return Case(Recipe(task, batch_size=8, epochs=1, options=options), PIPELINE, ranks=(3,))


BRANCHES = {GRAPH: "Python reads a tensor's value"}
SKIPS = {"cuts": ["blocks.1", "blocks.3"], "recompute": True}

# A string in place of a case names the test that has it, for those that need a launcher or several jobs.
TABLE = {
    "shared weights": {
        "embedding tied to the head": Case(Recipe(Task(models.Language, texts, habits.next_token), epochs=1)),
        "a block called twice, and weights read by the parent": recipe(models.Reusing),
        "one module in two places": recipe(models.repeated),
        "parameters in a list": recipe(models.Hoarding),
        "a penalty on tied parameters": recipe(models.tied, habits.with_penalty),
    },
    "frozen weights": {
        # The plain process has no gradient or optimizer state for what is frozen, so no rank may.
        "an adapter of rank 2": recipe(models.adapted, optimizer=adamw),
        "PEFT's LoRA": Case(Recipe(Task(models.lora, texts, LLAMA.loss), adamw), slow=True),
        "freezing in turn": recipe(models.frozen_at_first, between_steps=habits.freeze_in_turn),
        "thawing into a new group": Case(scripts.thawing_into_a_new_group),
    },
    "ranks that act differently": {
        "an expert for each rank": Case(scripts.an_expert_for_each_rank, DATA),
        "an expert for each rank, on a global batch": Case(
            functools.partial(scripts.an_expert_for_each_rank, batch=None),
            refused={DATA: "batch='local'", GRAPH: "differ in the step's graph"},
        ),
        "experts chosen by the rows": recipe(models.Routed, optimizer=adamw, refused=BRANCHES),
        "layer drop on each rank": Case(scripts.layer_drop_on_each_rank, DATA),
        "layer drop on each rank, on a global batch": Case(
            functools.partial(scripts.layer_drop_on_each_rank, batch=None),
            refused={DATA: "batch='local'", GRAPH: "differ in the step's graph"},
        ),
        "layer drop by Python": recipe(models.dropping_by_python, drop_last=True),
        "layer drop by NumPy": recipe(models.dropping_by_numpy, drop_last=True),
        "layer drop by its own generator": recipe(models.dropping_by_its_own, drop_last=True),
    },
    "odd sizes": {
        "scalars, short parameters, 3 rows and then 1": Case(Recipe(regression(Net, count=4), batch_size=3)),
        "5, 1 and 0 counted tokens": Case(
            Recipe(Task(models.Language, lambda: habits.counted(5, 1, 0), habits.next_token), batch_size=3)
        ),
        "class weights": Case(Recipe(habits.classification(weight=torch.tensor([1, 3, 0.5])), batch_size=7)),
        "label smoothing": Case(
            Recipe(habits.classification(label_smoothing=0.1), batch_size=5, options={"micro_batches": 2})
        ),
        "label smoothing with class weights": Case(
            Recipe(
                habits.classification(label_smoothing=0.1, weight=torch.tensor([1, 3, 0.5])),
                batch_size=5,
                options={"micro_batches": 2},
            )
        ),
        "a given weight": Case(Recipe(Task(models.small, habits.labelled, habits.by_hand), batch_size=5)),
        "a constant with no weight": Case(
            Recipe(Task(models.small, habits.labelled, habits.by_hand_or_nothing), batch_size=5), DATA
        ),
        "mixed types in a block": recipe(models.mixed, clip=0.1),
        "channels last": recipe(models.Convolving, optimizer=lambda p: adamw(p, fused=True)),
        "names that the loss reads": Case(Recipe(Task(models.small, habits.named, habits.by_name), epochs=1)),
    },
    "buffers": {
        "BatchNorm run twice": recipe(
            models.NormalisedTwice, drop_last=True, options={"batch_norm": "global"}
        ),
        "257 under bf16": lowered(models.Exact, "bf16", BF16),
        "not persistent, after building on meta": Case(lifetimes.built_on_meta),
        "spectral norm": recipe(models.spectral),
        "changed once in micro-batches": Case(scripts.a_buffer_through_micro_batches, GRAPH),
    },
    "optimizers": {
        "groups": recipe(models.small, optimizer=habits.grouped),
        "state from the start": recipe(
            models.small, optimizer=lambda p: torch.optim.Adagrad(p, initial_accumulator_value=0.1)
        ),
        "schedulers before and after": Case(scripts.schedulers_before_and_after),
        # Muon orthogonalises in bf16, which magnifies a difference in the last bit.
        "Muon": Case(Recipe(regression(models.matrices), torch.optim.Muon), tolerance=1e-3),
        "Adafactor": recipe(models.matrices, optimizer=torch.optim.Adafactor),
        "LAMB": recipe(models.matrices, optimizer=habits.Lamb),
        "L-BFGS": Case(scripts.a_step_with_a_closure, tolerance=1e-4),
        "two on one model": Case(scripts.two_optimizers_one_built_later),
        "restored from a state_dict": Case(scripts.an_optimizer_restored_from_its_state_dict),
        "two models, as adversaries": Case(scripts.adversaries),
        "an average by deepcopy": Case(scripts.average_by_deepcopy),
        "an average by AveragedModel": Case(scripts.average_by_averaged_model),
        "an EMA by AveragedModel": Case(scripts.ema_by_averaged_model),
        "an average by lerp": Case(scripts.average_by_lerp),
        "an average that teaches": Case(scripts.a_teacher_that_follows_the_student),
        "steps through .data": recipe(
            models.small, optimizer=lambda p: torch.optim.SGD(p, lr=0), between_steps=habits.step_by_hand
        ),
    },
    "global quantities": {
        "clipping": recipe(Net, clip=0.1),
        "clipping on 1, 2 and 3 ranks": "training/test_parity.py::test_presets",
        "stock clip_grad_norm_": Case(scripts.stock_clip_norm),
        "stock clip_grad_norm_ by the maximum": Case(scripts.stock_clip_max),
        "stock clip_grad_value_": Case(scripts.stock_clip_value),
        "norms by hand": Case(scripts.clip_by_hand),
        "an inf in one shard, found by hand": Case(scripts.skipping_by_hand),
        "an inf in one shard, found by GradScaler": Case(scripts.grad_scaler),
        "an inf in one shard, under fp16": Case(lifetimes.overflow_in_one_shard, tolerance=FP16),
        "many skipped steps": Case(lifetimes.overflow_at_every_step, refused={ALL: "steps in a row"}),
    },
    "autograd habits": {
        "blocks that return containers": recipe(models.Wrapping),
        "tensors that leave by an attribute": recipe(models.Leaking),
        "two forwards and a retained graph": Case(
            scripts.two_forwards_and_a_retained_graph, refused={GRAPH: r"Use run\.backward"}
        ),
        # These two also hold a frozen norm in a checkpointed block, and an unused head beside it.
        "checkpoint": recipe(lambda: models.Checkpointed(reentrant=False)),
        "reentrant checkpoint": recipe(lambda: models.Checkpointed(reentrant=True)),
        "zeroed gradients, and writes between steps": recipe(Net, between_steps=habits.shrink),
        "a gradient hook": recipe(models.masked),
        "a gradient penalty": recipe(models.small, habits.with_gradient_penalty),
        "a function with its own backward": recipe(models.rounded),
        "stock layers": recipe(models.Recurrent),
    },
    "precision": {
        "bf16": lowered(models.repeated, "bf16", BF16),
        "fp16": lowered(models.repeated, "fp16", FP16),
        "autocast over part of the model": Case(
            Recipe(regression(models.small, habits.with_autocast)), tolerance=BF16
        ),
        "autocast around backward": Case(scripts.autocast_around_backward, tolerance=BF16),
    },
    "start-up": {
        # In every case each rank has its own seed.
        "buffers seeded differently": recipe(models.with_random_buffer),
        "different models": Case(scripts.different_models, refused={ALL: r"parameter 1\.weight"}),
    },
    "inference": {
        "generating 2 and 5 tokens": Case(scripts.generating_different_lengths, slow=True),
        "evaluating 7 samples": Case(scripts.evaluating_seven_samples),
        "training through another method": recipe(Net, habits.through_another_method),
        "predicting with another method": Case(
            scripts.predicting_with_another_method,
            refused={PIPELINE: r"inside `with run\.gathered"},
            ranks=(3, 4),
        ),
        "predicting with a method that passes every cut": Case(
            scripts.predicting_with_another_method, ranks=(2,)
        ),
    },
    "randomness": {
        "dropout": Case(lifetimes.dropout, tolerance=None),
        "dropout on any mesh": "graph/execute/test_run.py::test_dropout_is_the_same_on_any_mesh",
    },
    "pipelines": {
        "8 rows in 3 micro-batches": in_three_stages(Net),
        "a new length at each step": Case(scripts.a_new_length_at_each_step),
        "a skip across stages": in_three_stages(models.Skipping, schedule="1f1b", **SKIPS),
        "a skip with no bubble": in_three_stages(models.Skipping, schedule="zero-bubble", **SKIPS),
    },
    "streams": {"3 and 5 batches": Case(lifetimes.streams_of_3_and_5_batches)},
    "checkpoints": {
        "before any step": Case(lifetimes.resuming(at=0)),
        "with live gradients": Case(lifetimes.resuming(at=2, live_gradients=True)),
        "3 batches into the second epoch": Case(lifetimes.resuming(at=7)),
        "state_dict on rank 0 alone": Case(lifetimes.saving_on_rank_0_alone),
        "between backward and step": (
            "checkpoint/test_resume.py::test_live_gradients_are_left_alone_and_warned_of_only_if_unused"
        ),
        "a rank killed in a save": "checkpoint/test_survival.py::test_ranks_are_killed_at_random_moments",
        "a truncated shard": (
            "checkpoint/test_faults.py::test_damage_is_named_and_the_checkpoint_before_serves"
        ),
        "4 ranks, then 3": "checkpoint/test_resume.py::test_tied_weights_go_through_replicated_shards",
        "any strategy, then any other": (
            "graph/execute/test_checkpoints.py::test_any_strategy_resumes_any_other"
        ),
    },
    "launching": {
        "awkward arguments": "launch/test_run.py::test_a_rank_sees_what_python_would_give_it",
        "a worker's own children": "launch/test_signals.py::test_nothing_outlives_the_launcher",
        "SIGTERM and a slow save": (
            "launch/test_signals.py::test_sigterm_lets_ranks_save_and_shows_a_save_that_fails"
        ),
        "two restarts in a row": "launch/test_restarts.py::test_numbered_hosts_restart_together_twice",
        "a rank that joins in mid-schedule": (
            "checkpoint/test_survival.py::test_a_job_grows_from_two_hosts_to_three_and_shrinks_again"
        ),
    },
    "compression": {
        "nothing but small vectors": "sync/test_compression.py::test_a_model_of_small_vectors",
        "a gradient of zeros": "sync/test_compression.py::test_zeros_leave_no_trace",
    },
}
