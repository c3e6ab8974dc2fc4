"""Training with a fused head and loss gives one process's result."""

import copy
import dataclasses
import logging
import weakref

import pytest
import torch
import torch.nn.functional as F

import shardwise as sw
from shardwise.fused_loss.heads import recipe_of
from shardwise.run.flops import ModelFlops
from tests.crew import on
from tests.fused_loss.scripts import (
    FUSED,
    READ,
    WORDS,
    Doubling,
    Words,
    check,
    flat,
    masked_mean,
    samples,
    shifted,
    task,
)
from tests.training.models import LLAMA, NET, Task
from tests.training.parity import Recipe, sgd


def recipe(task, plain_loop=False, **options):
    return Recipe(
        task, plain_loop=plain_loop, drop_last=True, epochs=1, options={"fuse_loss": True} | options
    )


def is_in_plan(crew, task, strategy, **options):
    def plan(comm):
        model = task.build()
        with sw.distribute(model, sgd(model.parameters()), strategy, fuse_loss=True, **options) as run:
            run.backward(task.loss, next(iter(run.batches(task.samples(), 6))))
            return [line for lines in run.plan.operators.values() for line in lines if "head_loss" in line]

    return crew.run(plan)[0]


@on(["shm"], [2])
@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("strategy", ["zero3", "tp=2"])
def test_the_logits_are_never_computed(crew, name, strategy):
    fused, computed = check(crew, recipe(FUSED[name]), strategy)
    assert fused >= 2
    assert not computed


@on(["shm"], [2])
@pytest.mark.parametrize("name", READ)
@pytest.mark.parametrize("strategy", ["zero3", "tp=2"])
def test_a_script_that_reads_the_logits_gets_them(crew, name, strategy):
    _, computed = check(crew, recipe(READ[name]), strategy)
    assert computed or strategy == "tp=2"


@on(["threads"], [1])
@pytest.mark.parametrize("name", [*FUSED, *READ])
def test_one_rank_fuses_plain_tensors(crew, name):
    _, computed = check(crew, recipe((FUSED | READ)[name], plain_loop=True), "ddp")
    assert bool(computed) == (name in READ)


@on(["gloo"], [3])
@pytest.mark.parametrize("task", [LLAMA, FUSED["weighted"]], ids=["llama", "weighted"])
@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("ddp", {"plain_loop": True}),
        ("zero1", {"batch": "local"}),
        ("zero2", {"micro_batches": 2}),
        ("zero3", {"plain_loop": True}),
        ("zero3", {"recompute": True}),
        ("tp=3", {}),
        ("tp=3", {"micro_batches": 2}),
        ("cp=3", {}),
        ("auto", {}),
    ],
    ids=str,
)
def test_every_strategy_fuses(crew, task, strategy, options):
    fused, computed = check(crew, recipe(task, **options), strategy)
    assert fused >= 2
    assert not computed


@on(["shm"], [2])
@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_a_stage_may_begin_at_the_head(crew, schedule):
    assert check(crew, recipe(LLAMA, cuts=["lm_head"], schedule=schedule, micro_batches=3), "pp=2")[0]


@on(["gloo"], [4])
def test_rows_and_words_are_split_together(crew):
    assert check(crew, recipe(LLAMA), "fsdp=2,tp=2")[0]


@on(["shm"], [2])
def test_tensor_parallelism_splits_the_words(crew):
    (line,) = is_in_plan(crew, LLAMA, "tp=2")
    assert "R, S0, R -> P" in line


@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["zero3", "tp=2"])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 3e-2), ("fp16", 5e-3)])
def test_mixed_precision(crew, strategy, precision, tolerance):
    assert check(crew, recipe(FUSED["capped"], precision=precision), strategy, tolerance)[0]


@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["ddp", "zero3", "tp=2"])
def test_logits_that_are_read_after_the_step_are_of_the_weights_before_it(crew, strategy):
    def script(world):
        model, kept = Words(tied=True), []
        optimizer = sgd(model.parameters())
        run = world.distribute(model, optimizer, fuse_loss=True)

        def loss_fn(model, batch):
            logits, loss = model(batch["input_ids"], batch["labels"])
            kept.append(logits)
            return loss

        for batch in run.batches(samples(), 6, drop_last=True):
            world.train_on(batch, loss_fn, model, optimizer, plain_loop=False)
        world.note("tensors", {str(at): each for at, each in enumerate(kept)})

    assert check(crew, script, strategy)[0] == 2


@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["zero3", "tp=2"])
def test_a_batch_without_targets_has_no_gradient(crew, strategy):
    def step(comm):
        model = Words()
        with sw.distribute(model, None, strategy, fuse_loss=True) as run:
            batch = {"input_ids": torch.ones(4, 8, dtype=torch.long), "labels": torch.full((4, 8), -100)}
            return run.backward(FUSED["flat"].loss, run.split(batch)), run.clip_grad_norm(1.0)

    loss, norm = crew.run(step)[0]
    assert loss.isnan()
    assert norm == 0


@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["zero3", "tp=2"])
@pytest.mark.parametrize("name", ["flat", "weighted", "masked mean"])
def test_an_evaluation_weights_its_batches_as_unfused(crew, strategy, name):
    def evaluate(comm, fuse_loss):
        torch.manual_seed(0)
        with sw.distribute(FUSED[name].build(), None, strategy, fuse_loss=fuse_loss) as run:
            return run.evaluate(FUSED[name].loss, run.batches(samples(), 5))

    torch.testing.assert_close(*(crew.run(evaluate, each)[0] for each in (True, False)))


@on(["threads"], [1])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_deferred_logits_leave_torch_as_plain_ones_do(crew, context):
    ids = torch.randint(WORDS, (2, 8))
    ways = {
        "numpy": lambda logits: logits.numpy().tolist(),
        "list": lambda logits: logits.tolist(),
        "text": lambda logits: repr(logits[0, 0]),
        "format": lambda logits: f"{logits[0, 0, 0]:.3f}",
        "new data": lambda logits: setattr(logits, "data", logits + 1) or (logits * 2).tolist(),
        "copy": lambda logits: copy.deepcopy(logits).tolist(),
        "address": lambda logits: logits.data_ptr() - logits[0].data_ptr(),
        "keyword": lambda logits: torch.sum(input=logits).item(),
        "unsqueezed": lambda logits: logits.unsqueeze_(0).sum(0).tolist(),
        "parameter": lambda logits: (2 * torch.nn.Parameter(logits)).tolist(),
        "loss": lambda logits: round(flat(logits.float(), ids).item(), 4),
    }

    def read(comm):
        model = Words()
        with context():
            expected = {name: way(model(ids)) for name, way in ways.items()}
        with sw.distribute(model, None, "ddp", fuse_loss=True), context():
            assert type(model(ids)) is not torch.Tensor
            assert {name: way(model(ids)) for name, way in ways.items()} == expected

    crew.run(read)


@on(["threads"], [1, 2])
@pytest.mark.parametrize("part", [lambda logits: logits, lambda logits: logits[:, -1]], ids=["all", "last"])
def test_a_parameter_may_start_from_logits(crew, part):
    def script(world):
        model, ids = Words(), torch.arange(16).view(2, 8)
        run = world.distribute(model, fuse_loss=True)
        with torch.no_grad():
            soft = torch.nn.Parameter(part(model(run.split(ids) if world.strategy else ids)))
        optimizer = torch.optim.SGD([soft], lr=0.1)
        for _ in range(2):
            soft.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        world.note("tensors", {"soft": soft})

    assert check(crew, script, "ddp") == (0, crew.size)


@on(["shm"], [2])
@pytest.mark.parametrize(("strategy", "few"), [("zero3", 4), ("tp=2", 3)])
def test_by_default_only_large_logits_are_fused(crew, strategy, few):
    def script(rows):
        def train(world):
            model = torch.nn.Sequential(torch.nn.Embedding(4096, 8), torch.nn.Linear(8, 4096))
            optimizer = sgd(model.parameters())
            run = world.distribute(model, optimizer)
            for count in rows:
                ids = torch.randint(4096, (count, 64), generator=torch.Generator().manual_seed(count))
                batch = run.split(ids) if world.strategy else ids
                world.train_on(batch, lambda model, ids: flat(model(ids), ids), model, optimizer, False)

        return train

    assert check(crew, script([few, few]), strategy) == (0, 0)
    assert check(crew, script([few, few, 8, 10, 14, few]), strategy) == (3, 0)


@on(["shm"], [2])
def test_it_can_be_turned_off(crew):
    assert check(crew, recipe(task(), fuse_loss=False), "zero3") == (0, 0)


def plain_loop(loss_of, **options):
    """`loss_of(world, logits, labels)` is all that differs between the scripts."""

    def script(world):
        model = Words(**options)
        optimizer = sgd(model.parameters())
        run = world.distribute(model, optimizer, fuse_loss=True)

        def loss_fn(model, batch):
            return loss_of(world, model(batch["input_ids"]), batch["labels"])

        for batch in run.batches(samples(), 6, drop_last=True):
            world.train_on(batch, loss_fn, model, optimizer, plain_loop=True)

    return script


@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
@pytest.mark.parametrize("loss", [shifted, masked_mean], ids=["mean", "rows"])
@pytest.mark.parametrize(
    "look",
    [repr, lambda logits: logits[0], lambda logits: logits.argmax(-1), lambda logits: logits.grad_fn],
    ids=["print", "row", "guesses", "node"],
)
def test_one_rank_alone_may_look_at_the_logits(crew, strategy, loss, look):
    def loss_of(world, logits, labels):
        if world.rank == 1:
            look(logits)
        return loss(2 * logits.tanh(), labels)

    assert check(crew, plain_loop(loss_of, tied=True), strategy) == (2, 0)


@on(["threads"], [1, 2])
def test_logits_of_inference_mode_give_ordinary_tensors_outside_it(crew):
    def script(world):
        teacher, model = Words(), Words()
        optimizer = sgd(model.parameters())
        world.distribute(teacher, fuse_loss=True)

        def loss_fn(model, batch):
            with torch.inference_mode():
                logits = teacher(batch["input_ids"])
            return F.mse_loss(model(batch["input_ids"]), logits / 2)

        for batch in world.distribute(model, optimizer).batches(samples(), 6, drop_last=True):
            world.train_on(batch, loss_fn, model, optimizer, plain_loop=True)

    check(crew, script, "ddp")


@on(["threads"], [2])
@pytest.mark.parametrize(
    "head",
    [
        lambda self, x: self.head(Doubling.Kernel.apply(x)),
        lambda self, x: Doubling.Kernel.apply(self.head(x)),
        lambda self, x: self.doubling(self.head(x)),
        lambda self, x: self.head(x).sigmoid(),
        lambda self, x: F.linear(x, F.normalize(self.head.weight)),
    ],
    ids=["kernel before", "kernel after", "module after", "read", "normalised"],
)
def test_a_model_that_cannot_fuse_stays_on_local_rows(crew, head, caplog):
    def build():
        model = Words(head)
        model.doubling = Doubling()
        return model

    with caplog.at_level(logging.DEBUG, "shardwise.eager.local_blocks"):
        check(crew, recipe(Task(build, samples, task().loss)), "zero3")
    assert [each for each in caplog.messages if "the model" in each] == ["the model runs on local rows"] * 2


@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["ddp", "zero3", "tp=2"])
@pytest.mark.parametrize(
    ("task", "precision"),
    [
        (FUSED["later bias"], "bf16"),
        (task(head=lambda self, x: F.linear(x.bfloat16(), self.head.weight.bfloat16()).float()), None),
    ],
    ids=["bias in fp32", "cast weight"],
)
def test_operands_of_other_dtypes_are_fused(crew, strategy, task, precision):
    fused, computed = check(crew, recipe(task, precision=precision), strategy, 3e-2)
    assert fused
    assert not computed


@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["zero3", pytest.param("tp=2", marks=pytest.mark.slow)])
def test_the_gradients_of_many_small_losses_do_not_outgrow_the_logits(crew, strategy):
    def by_position(logits, labels):
        return sum(F.cross_entropy(logits[:, at], labels[:, at].clamp(min=0)) for at in range(8)) / 8

    fused, _ = check(crew, recipe(task(by_position)), strategy)
    assert 2 * 3 <= fused <= 2 * 6  # Two steps. The width is 7, and a rank has 24 or 48 rows.


@on(["threads"], [1, 2])
@pytest.mark.parametrize("keep", [lambda logits: logits[:, -1].clone(), lambda logits: logits.abs_()])
def test_logits_that_an_evaluation_keeps_let_go_of_the_weights_copy(crew, keep):
    def is_freed(comm):
        with sw.distribute(model := Words(), None, "ddp", fuse_loss=True) as run, torch.no_grad():
            logits = model(run.split(torch.ones(4, 8, dtype=torch.long)))
            memory = weakref.ref(recipe_of(logits).product.weight.untyped_storage())
            logits = keep(logits)
            return memory() is None

    assert all(crew.run(is_freed))


@on(["threads"], [1, 2])
@pytest.mark.parametrize("name", ["inside", "z-loss"])
def test_the_flops_are_those_of_the_script_as_written(crew, name):
    def flops(comm, fuse_loss):
        task = (FUSED | READ)[name]
        model = task.build()
        with sw.distribute(model, sgd(model.parameters()), "zero3", fuse_loss=fuse_loss) as run:
            batch, counter = next(iter(run.batches(task.samples(), 6))), ModelFlops(run._steps)
            for _ in range(2):  # The first step verifies the modules.
                counter.begin(task.loss)
                run.backward(task.loss, batch)
                counter.end(run._steps.last_size)
                counter.stop()
                total = counter.take()
            return total

    assert crew.run(flops, True) == crew.run(flops, False)


@pytest.mark.slow
@on(["shm"], [2])
@pytest.mark.parametrize("batch", ["global", "local"])
def test_a_loss_that_the_script_compiles_takes_deferred_logits(crew, batch):
    def loss_fn(model, rows):
        def loss(logits, labels):
            return F.cross_entropy(logits.float() / 2, labels)

        compiled = torch.compile(loss, backend="aot_eager", fullgraph=batch == "local")
        return compiled(model(rows["input_ids"]).view(-1, WORDS), rows["labels"].clamp(min=0).view(-1))

    check(crew, recipe(Task(Words, samples, loss_fn), plain_loop=True, batch=batch), "ddp")


@on(["threads"], [1])
def test_a_later_micro_batch_may_verify_a_model_that_reads_its_logits(crew):
    """The last batch's parts have two rows, two and one."""
    script = Recipe(NET, epochs=1, batch_size=8, options={"micro_batches": 3, "fuse_loss": True})
    assert check(crew, script, "zero3")[1]


class OwnHead(torch.nn.Module):
    """A head that is a module of modules, as RoBERTa's is, or a bare parameter with classes of its own."""

    def __init__(self, is_bare):
        super().__init__()
        self.words = Words(head=lambda _, x: x)
        del self.words.head, self.words.shift
        self.layers = torch.nn.Sequential(torch.nn.LayerNorm(7), torch.nn.Linear(7, 60))
        self.matrix = torch.nn.Parameter(torch.randn(61, 7)) if is_bare else None

    def forward(self, ids):
        x = self.words(ids)
        return self.layers(x) if self.matrix is None else torch.nn.functional.linear(x, self.matrix)


@on(["shm"], [2])
@pytest.mark.parametrize("is_bare", [False, True], ids=["module", "bare"])
def test_recomputing_leaves_a_head_fused(crew, is_bare):
    own = dataclasses.replace(task(), build=lambda: OwnHead(is_bare))
    assert check(crew, recipe(own, recompute=True), "zero3") == (2, 0)


@on(["shm"], [2])
def test_local_sgd_refuses_rows_that_interact_in_deferred_logits(crew):
    def step(comm):
        model, interacting = Words(), task(lambda logits, _: (logits / 2).softmax(0).square().mean())
        run = sw.distribute(model, sgd(model.parameters()), sync=sw.sync.LocalSGD(), fuse_loss=True)
        with run, pytest.raises(sw.UsageError, match="rows of a batch interact"):
            run.backward(interacting.loss, next(iter(run.batches(samples(), 6))))

    crew.run(step)
