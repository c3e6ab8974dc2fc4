import math
import re
import runpy
import signal
import subprocess
import sys
import textwrap
import time

import pytest
import torch
from safetensors.torch import load_file

from shardwise.tools.check import compare
from shardwise.tools.check.report import describe
from shardwise.tools.check.verdict import ComparisonPoint, Gap, RunLog, Undecided, judge
from tests.cli.commands import TIMEOUT, assert_refused, execute, shardwise, started

CHECK = [sys.executable, "-P", "-c", "from shardwise.cli import check; check()"]

PRELUDE = """
import random, sys
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
import shardwise as sw

data = torch.utils.data.TensorDataset(torch.randn(64, 8), torch.randn(64, 1))

def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Tanh(), nn.Linear(16, 1))

def loss_fn(model, batch):
    return F.mse_loss(model(batch[0]).float(), batch[1])

def train(model, loss_fn=loss_fn, after=lambda run, step: None, **options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    with sw.distribute(model, optimizer, **options) as run:
        for step, batch in enumerate(run.batches(data, 8), 1):
            run.backward(loss_fn, batch)
            optimizer.step()
            optimizer.zero_grad()
            after(run, step)
"""


@pytest.fixture
def check(tmp_path):
    """Checks a script that seeds nothing, and sees that the check leaves no file behind."""
    (scratch := tmp_path / "scratch").mkdir()

    def check(script, *flags, arguments=()):
        (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(script))
        result = execute(*CHECK, *flags, "train.py", *arguments, cwd=tmp_path, TMPDIR=str(scratch))
        assert not list(scratch.glob("shardwise*"))
        return result

    return check


def assert_says(result, status, *phrases):
    assert result.returncode == status, result.stdout + result.stderr
    said = " ".join((result.stdout if status < 2 else result.stderr).split())
    for phrase in phrases:
        assert phrase in said


@pytest.mark.full
def test_per_rank_batch_norm_is_caught(check):
    result = check("train(mlp(nn.BatchNorm1d(16)), batch_norm='local')", "--strategy", "ddp")
    assert_says(
        result,
        1,
        "first depart from one at step 1 of AdamW.",
        "The loss differs",
        "The gradient of 0.weight differs",
        "The buffer 1.running_mean differs",
        "Likely cause: Module 1 is a BatchNorm",
    )
    assert result.stdout.count("Likely cause") == 1
    assert "The weight" not in result.stdout, "the optimizer is not to blame"


NOISY = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp(nn.BatchNorm1d(16), nn.Dropout(0.5))

        def forward(self, *, x):
            return self.body(x + torch.randn_like(x))

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run = sw.distribute(model, optimizer)
    for x, y in {batches}:
        output = model(x=x) + torch.rand(len(x), 1)
        (output.roll(1, 0) - y).square().sum().div({divisor}).backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.mark.slow
def test_a_plain_loop_with_dropout_noise_and_rows_that_interact_passes_as_it_is(check):
    result = check(NOISY.format(batches="run.batches(data, 7)", divisor=7))
    assert_says(result, 0, "in 3 steps")
    assert "Dropout" not in result.stdout
    assert "could hide" not in result.stdout


@pytest.mark.full
@pytest.mark.parametrize(
    ("batches", "divisor", "words"),
    [
        ("run.batches(data, 7)", "1 + run.world_size / 100", "something that depends on the ranks"),
        ("[run.join(data[run.rank : 7 : run.world_size])]", 7, "rows in another order"),
    ],
    ids=["world size", "order"],
)
def test_a_fault_shows_through_dropout_and_noise(check, batches, divisor, words):
    result = check(NOISY.format(batches=batches, divisor=divisor))
    assert_says(result, 1, "at step 1 of SGD.", words)
    assert result.stdout.count("Likely cause") == 1


@pytest.mark.full
def test_dropout_is_off_from_the_first_step_in_which_the_ranks_bring_their_own_rows(check):
    script = """
        model = mlp(nn.Dropout(0.5))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run = sw.distribute(model, optimizer)
        for step, rows in enumerate([8, 8, 7]):
            batch = data[run.rank : rows : run.world_size] if step else run.split(data[:rows])
            loss_fn(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    assert_says(check(script), 1, "at step 3 of SGD.", "Dropout was", "got [4, 3] rows")


@pytest.mark.full
def test_routing_passes_with_micro_batches(check):
    script = """
        class Routed(nn.Module):
            def __init__(self):
                super().__init__()
                self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))

            def forward(self, x):
                output = torch.zeros_like(x)
                for number, expert in enumerate(self.experts):
                    (rows,) = torch.where(x[:, :2].argmax(1) == number)
                    output = output.index_add(0, rows, expert(x[rows]))
                return output

        train(mlp(Routed(), nn.Dropout(0.5)), micro_batches=2)
    """
    result = check(script)
    assert_says(result, 0, "in 3 steps")
    assert "Dropout" not in result.stdout


@pytest.mark.full
@pytest.mark.parametrize("batch", ["global", "local"])
def test_dropout_no_seeds_and_a_gradient_that_is_all_rounding_pass(check, batch):
    """The key's bias has no gradient on paper, and AdamW makes a full step of what rounding leaves."""
    script = """
        from torch.utils.checkpoint import checkpoint

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.query, self.key, self.head = nn.Linear(2, 4), nn.Linear(2, 4), nn.Linear(4, 1)
                self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.3, batch_first=True)
                self.rnn = nn.GRU(4, 4, 2, dropout=0.3, batch_first=True)

            def forward(self, x):
                x = x.view(-1, 4, 2)
                q, k = self.query(x), self.key(x)
                x = F.scaled_dot_product_attention(q, k, q, dropout_p=0.3)
                x, _ = self.rnn(checkpoint(self.layer, x, use_reentrant=False))
                return self.head(F.dropout(x[:, -1]))

        assert sys.argv == ["train.py", "--steps", "a b", "$HOME", ""] and __name__ == "__main__"
        order = np.random.permutation(64).tolist()
        random.shuffle(order)
        data = torch.utils.data.Subset(data, order)
        print("the script's own output")
        train(Net(), after=lambda run, step: step > 3 and sys.exit("not stopped"), batch=BATCH)
    """
    result = check(script.replace("BATCH", repr(batch)), arguments=["--steps", "a b", "$HOME", ""])
    assert_says(result, 0, "agree with one, up to rounding, in 3 steps", "does not seed")
    assert ("Dropout was" in result.stdout) == (batch == "local")
    assert "own output" not in result.stdout
    assert "could hide" not in result.stdout


@pytest.mark.slow
def test_a_plain_loop_with_two_models_and_accumulation_ends_early_and_keeps_the_users_files(check, tmp_path):
    script = """
        torch.manual_seed(0)
        first, second = nn.Linear(8, 8), mlp()
        first.load_state_dict(torch.load("first.pt"))
        one = torch.optim.SGD(first.parameters(), lr=0.1, momentum=0.9)
        run = sw.distribute(first, one)
        sw.distribute(second)
        other = torch.optim.RMSprop(second.parameters())
        calls = 4 // run.world_size
        for step in range(2):
            for call in range(calls):
                start = 16 * step + 4 * (call * run.world_size + run.rank)
                x, y = data[start : start + 4]
                (F.mse_loss(second(first(x)), y) / calls).backward()
            nn.utils.clip_grad_norm_(second.parameters(), 0.1)
            for optimizer in (one, other):
                optimizer.step()
                optimizer.zero_grad()
        state = run.full_state_dict()
        if run.rank == 0:
            torch.save(state, "first.pt")
            assert torch.equal(torch.load("first.pt")["weight"], state["weight"])
            torch.save(state, f="new.pt")
    """
    torch.save(torch.nn.Linear(8, 8).state_dict(), tmp_path / "first.pt")
    before = (tmp_path / "first.pt").read_bytes()
    assert_says(
        check(script),
        0,
        "step 2 of RMSprop",
        "in 2 steps of SGD and 2 steps of RMSprop",
        "ended before it had taken 3 steps",
    )
    assert (tmp_path / "first.pt").read_bytes() == before
    assert not (tmp_path / "new.pt").exists()


@pytest.mark.slow
def test_both_runs_resume_from_the_users_checkpoint_and_leave_it_alone(check, tmp_path, monkeypatch):
    script = """
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
        run = sw.distribute(model, optimizer)
        batches = run.batches(data, 8)
        run.load("ckpt", {"batches": batches}, missing_ok=True)
        assert batches.epoch == int(sys.argv[1])
        for batch in batches:
            run.backward(loss_fn, batch)
            optimizer.step()
            optimizer.zero_grad()
            run.save("ckpt", {"batches": batches}, keep=1, background=True)
            run.export(path="model")
    """

    def files():
        return {path: path.read_bytes() for path in tmp_path.glob("[cm]*/**/*") if path.is_file()}

    (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(script))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", "0"])
    runpy.run_path("train.py")["run"].close()
    before = files()
    assert {path.relative_to(tmp_path).parts[0] for path in before} == {"ckpt", "model"}
    assert_says(check(script, arguments=[1]), 0, "in 3 steps")
    assert files() == before


@pytest.mark.full
def test_a_small_late_fault_is_found_at_its_step_and_parameter(check):
    script = """
        model, late = mlp(), []
        model[2].bias.register_hook(lambda gradient: gradient * 1.002 if late else None)
        train(model, after=lambda run, step: step == 2 and run.rank == 1 and late.append(step))
    """
    result = check(script)
    assert_says(result, 1, "at step 3 of AdamW.", "The gradient of 2.bias differs", "such as a hook")
    assert "In all" not in result.stdout


@pytest.mark.slow
def test_a_replica_that_strays_is_caught_although_rank_0_is_right(check):
    script = """
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run = sw.distribute(model, optimizer, "ddp")
        optimizer.param_groups[0]["lr"] /= 1 + run.rank
        run.backward(loss_fn, next(iter(run.batches(data, 8))))
        optimizer.step()
    """
    assert_says(check(script), 1, "at step 1 of SGD.", "different values of 0.weight, and 3 other weights.")


GRAPHED = """
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out, self.drop = nn.Linear(4, 12), nn.Linear(4, 4), nn.Dropout(0.3)

        def forward(self, x):
            q, k, v = self.qkv(x).unflatten(2, (3, 2, 2)).permute(2, 0, 3, 1, 4)
            heads = F.scaled_dot_product_attention(q, k, v, dropout_p=0.3)
            return x + self.drop(self.out(heads.transpose(1, 2).flatten(2)))

    def after(run, step):
        if run.rank == 0:
            run.plan.save("plan.json")
        if step == 1 and sys.argv[1:] == ["fault"] and run.world_size > 1:
            with torch.no_grad():
                model[2].out.weight.mul_(1.01)

    model = nn.Sequential(nn.Unflatten(1, (2, 4)), Block(), Block(), nn.Flatten(), nn.Linear(8, 1))
    train(model, after=after)
"""


@pytest.mark.full
def test_an_automatic_plan_passes(check, tmp_path):
    assert_says(check(GRAPHED, "--strategy", "auto"), 0, "in 3 steps", "Dropout was")
    assert not (tmp_path / "plan.json").exists()


@pytest.mark.full
def test_a_pipeline_agrees_up_to_a_planted_fault(check):
    result = check(GRAPHED, "--strategy", "pp=2", arguments=["fault"])
    assert_says(result, 1, "at step 2 of AdamW.", "The weight 2.out.weight differs")


@pytest.mark.full
def test_a_plan_file_of_tensor_parallelism_passes_and_is_not_overwritten(check, tmp_path):
    (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(GRAPHED))
    seeded = "import runpy, torch; torch.manual_seed(0); runpy.run_path('train.py')"
    (tmp_path / "seeded.py").write_text(seeded)
    result = shardwise("run", "-n", 2, "--strategy", "tp=2", "seeded.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    plan = (tmp_path / "plan.json").read_text()

    assert_says(check(GRAPHED, "--strategy", "plan.json"), 0, "in 3 steps")
    assert (tmp_path / "plan.json").read_text() == plan


@pytest.mark.full
def test_other_first_weights_are_a_difference_unless_every_run_has_others(check):
    script = """
        model = mlp()
        model[0].weight.data.copy_(torch.from_numpy(np.random.default_rng().random((16, 8))))
        model[2].weight.data.mul_(sw.connect().world_size)
        train(model)
    """
    result = check(script, "--steps", 1)
    assert_says(result, 1, "start from other values", "The weight 2.weight differs", "differ from run to run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("pass", "never called sw.distribute"),
        ("sw.distribute(mlp())", "took no optimizer step before it ended"),
    ],
)
def test_a_check_that_cannot_be_made_says_why(check, script, words):
    assert_says(check(script), 3, words)


@pytest.mark.slow
def test_a_script_is_stopped_before_it_destroys_the_users_weights(check, tmp_path):
    script = """
        import os, shutil
        from pathlib import Path

        for _ in range(2):  # What it has written itself is its own.
            Path(own := f"own-{os.getpid()}.pt").write_bytes(b"new")
        for harm in (
            lambda: os.replace(own, "out/best.pt"),
            lambda: os.rename("out", "old"),
            lambda: Path("out/best.pt").unlink(),
            lambda: shutil.rmtree("out", ignore_errors=True),
        ):
            try:
                harm()
            except sw.ShardwiseError:
                pass
        os.remove(own)
        Path("out/log.txt").write_text("new")
        with open("out/best.pt", "wb") as file:
            torch.save({}, file)
    """
    (tmp_path / "out").mkdir()
    for name in ("best.pt", "log.txt"):
        (tmp_path / "out" / name).write_text("old")
    assert_says(check(script), 3, "about to overwrite", "best.pt", "train.py failed on 2 ranks")
    assert (tmp_path / "out/best.pt").read_text() == "old"
    assert (tmp_path / "out/log.txt").read_text() == "old"


@pytest.mark.full
def test_what_an_earlier_run_left_is_there_in_each_run_and_afterwards(check, tmp_path):
    script = """
        import os, shutil, safetensors.numpy
        from pathlib import Path

        comm = sw.connect()
        assert Path("log.csv").read_text() == Path("plots/loss.txt").read_text() == "old"
        comm.barrier()
        Path("log.csv").write_text("new")
        if comm.rank == 0:
            shutil.rmtree("plots")
            Path("draft").write_text("new")
            os.replace("draft", "results.json")
            traced = torch.jit.trace(nn.Linear(2, 2), torch.ones(2))
            traced.save("traced.pt")
            torch.jit.load("traced.pt")
            safetensors.numpy.save_file({"w": np.ones(2)}, "w.safetensors")
        train(mlp())
    """
    (tmp_path / "plots").mkdir()
    names = ("log.csv", "plots/loss.txt", "results.json", "traced.pt", "w.safetensors")
    for name in names:
        (tmp_path / name).write_text("old")
    assert_says(check(script, "--steps", 1), 0, "in 1 step of AdamW")
    assert [(tmp_path / name).read_bytes() for name in names] == [b"old"] * len(names)


SCHEDULED = """
    model = mlp()
    nn.init.zeros_(model[2].weight)  # As LoRA starts: no gradient reaches the first layer.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: {rate})
    run = sw.distribute(model, optimizer)
    for batch in run.batches(data, 8):
        run.backward(lambda model, batch: {scale} * loss_fn(model, batch), batch)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("rate", "scale", "status", "words"),
    [
        ("1", 0, 3, "Every gradient was zero in 5 steps of AdamW"),  # Weight decay still moves the weights.
        ("0", 1, 3, "No gradient moved a weight in 5 steps of AdamW"),
        ("step / 100", 1, 0, "in 2 steps of AdamW. Later steps were not checked."),
    ],
    ids=["zero gradients", "zero rate", "warm-up"],
)
def test_a_pass_needs_a_gradient_that_moves_a_weight(check, rate, scale, status, words):
    result = check(SCHEDULED.format(rate=rate, scale=scale), "--steps", 1)
    assert_says(result, status, words)
    assert ("Same" in result.stdout) == (status == 0)


def test_bad_usage_is_refused(tmp_path):
    (tmp_path / "train.py").touch()
    assert_refused(execute(*CHECK), "Name the script")
    assert_refused(execute(*CHECK, "trian.py", cwd=tmp_path), "Did you mean train.py?")
    assert_refused(execute(*CHECK, "--strategy", "zero4", "train.py", cwd=tmp_path), "Unknown strategy")
    assert_refused(execute(*CHECK, "--strategy", "tp=4", "train.py", cwd=tmp_path), "needs 4 ranks")
    assert_refused(execute(*CHECK, "-n", 1, "train.py", cwd=tmp_path), "not in the range")


@pytest.mark.full
def test_half_precision_passes_with_overflow_and_closures(check):
    script = """
        model, other = mlp(), mlp()
        optimizer = torch.optim.AdamW(model.parameters())
        lbfgs = torch.optim.LBFGS(other.parameters(), max_iter=2)
        run = sw.distribute(model, optimizer, precision="fp16", micro_batches=2)
        second = sw.distribute(other, lbfgs, "ddp", precision="bf16")
        for batch in run.batches(data, 8):
            with run.no_sync():
                run.backward(lambda model, batch: 8 * loss_fn(model, batch), batch)
            optimizer.step()
            optimizer.zero_grad()
            lbfgs.step(lambda: lbfgs.zero_grad() or second.backward(loss_fn, batch))
    """
    result = check(script, "--steps", 2)
    assert_says(result, 0, "overflowed in fp16", "step 2 of LBFGS", "In bfloat16, rounding could hide")


@pytest.mark.full
def test_rounding_that_a_model_and_an_optimizer_magnify_is_measured_and_passes(check):
    """Large terms cancel in the gradients, and Muon iterates in bfloat16."""
    script = """
        layers = [each for _ in range(6) for each in (nn.Linear(64, 64, bias=False), nn.ReLU())]
        model = nn.Sequential(nn.Linear(8, 64, bias=False), *layers, nn.Linear(64, 6, bias=False))
        optimizer = torch.optim.Muon(model.parameters(), lr=0.02)
        run = sw.distribute(model, optimizer)
        x, y = data[:8]
        pairs = torch.utils.data.TensorDataset(torch.cat([x, x]), torch.cat([y + 3000, y - 3000]))
        for _ in range(3):
            for batch in run.batches(pairs, 16):
                run.backward(lambda model, batch: (model(batch[0]) - batch[1]).square().mean(), batch)
                optimizer.step()
                optimizer.zero_grad()
    """
    result = check(script, "-n", 3, "--backend", "gloo")
    assert_says(result, 0, "3 ranks agree with one")
    assert "to measure rounding" in result.stderr


@pytest.mark.full
def test_a_fault_shows_through_bf16(check):
    script = """
        total = lambda model, batch: loss_fn(model, batch) * len(batch[0])
        train(mlp(), total, precision="bf16", batch="local")
    """
    assert_says(check(script), 1, "at step 1 of AdamW.", "it is a sum over the rows")


# New in each run, but alike on its ranks, as `run.batches` demands.
UNSEEDED = (
    "sw.connect().broadcast(data.tensors[0].copy_(torch.tensor(np.random.default_rng().random((64, 8)))))"
)


@pytest.mark.full
@pytest.mark.parametrize(
    ("script", "words"),
    [
        (UNSEEDED, "different data"),
        ("nn.Tanh.forward = lambda self, x: x + torch.randn_like(x)", "random numbers other than dropout"),
    ],
)
def test_a_script_that_differs_from_itself_is_not_blamed_on_the_ranks(check, script, words):
    assert_says(check(script + "\ntrain(mlp(), batch='local')"), 3, "two runs on one rank differ", words)


@pytest.mark.slow
def test_an_interrupt_in_the_second_run_ends_the_check_and_leaves_nothing(tmp_path):
    wait = "lambda run, step: run.world_size == 1 and (open('waiting', 'w'), __import__('time').sleep(600))"
    (tmp_path / "train.py").write_text(f"{PRELUDE}train(mlp(), after={wait})")
    options = {"cwd": tmp_path, "stderr": subprocess.DEVNULL}
    with started([*CHECK, "train.py"], {"TMPDIR": str(tmp_path)}, **options) as process:
        deadline = time.monotonic() + TIMEOUT
        while not (tmp_path / "waiting").exists():
            assert process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.1)
        assert all(load_file(path) for path in tmp_path.glob("shardwise-check-*/recorded/0/*"))
        process.send_signal(signal.SIGINT)
        assert process.wait(TIMEOUT) == 130
    assert not list(tmp_path.glob("shardwise*"))


def notes(*steps, **moment):
    """A run's notes, from each step's gaps."""
    moments = [ComparisonPoint("start")]
    for number, gaps in enumerate(steps, 1):
        early = [gap for gap in gaps if gap.kind in ("loss", "gradient")]
        moments.append(ComparisonPoint("gradients", f"step {number}", gaps=early, **moment))
        moments.append(
            ComparisonPoint("weights", f"step {number}", gaps=[g for g in gaps if g not in early], **moment)
        )
    return RunLog(moments, was_stopped=True, precision="float32")


def gap(distance, kind="gradient", name="w", dtype="float32", **more):
    return Gap(kind, name, dtype, distance, 1.0, 1.0, **more)


def test_a_difference_is_rounding_only_within_what_the_nudge_did():
    many, nudged = notes([], []), notes([gap(1e-9)], [gap(1e-4)])
    assert not judge(2, many, notes([gap(5e-4)], [gap(0)]), nudged).differs
    assert judge(2, many, notes([gap(0)], [gap(2e-3)]), nudged).steps[-1].name == "step 2"
    assert judge(2, many, notes([gap(0), gap(1e-9, "buffer", dtype="int64")], [gap(0)]), nudged).differs
    with pytest.raises(Undecided, match="would hide a fault"):
        judge(2, many, notes([gap(0.05)], [gap(0)]), notes([gap(0.02)], [gap(0)]))


def test_another_learning_rate_is_a_difference_however_small_the_step():
    one = notes([gap(0), gap(1e-7, "weight")], rates=[1e-8])
    assert not judge(2, notes([], rates=[1e-8]), one, None).differs
    report = describe(judge(2, notes([], rates=[2e-8]), one, None), 1)
    assert "The learning rate is [2e-08] on 2 ranks, and [1e-08] on one" in report


def test_a_start_that_differs_in_every_run_passes_and_excuses_no_later_fault():
    many, one, nudged = notes([]), notes([gap(0)]), notes([gap(0)])
    one.points[0].gaps = nudged.points[0].gaps = [gap(1, "weight")]
    assert not judge(2, many, one, nudged).differs
    one.points[2].gaps = [gap(1e-3, "weight")]
    assert judge(2, many, one, nudged).differs


def test_agreeing_on_nothing_is_no_pass():
    with pytest.raises(Undecided, match="No step had gradients"):
        judge(2, notes([]), notes([gap(0, "weight")]), None)
    with pytest.raises(Undecided, match="NaN or infinite on one rank too"):
        judge(2, notes([]), notes([gap(0, is_finite=False)]), None)


def test_steps_of_zeros_are_not_counted_and_no_optimizer_hides_behind_another():
    zero = Gap("gradient", "w", "float32", 0.0, 0.0, 0.0)
    many, one = notes([], [], optimizer="SGD"), notes([gap(0)], [zero], optimizer="SGD")
    assert "in 1 step of SGD." in describe(judge(2, many, one, None), 2)
    for moment in one.points[3:]:
        moment.optimizer = "Adam"
    with pytest.raises(Undecided, match="Every gradient was zero in 1 step of Adam"):
        judge(2, many, one, None)


def test_another_number_of_steps_is_a_difference():
    verdict = judge(2, notes([]), notes([gap(0)], []), None)
    assert verdict.differs
    assert "on 2 ranks the script ends, where on one rank it has the gradients for step 2" in describe(
        verdict, 3
    )


@pytest.mark.parametrize(
    ("fault", "many", "one", "words"),
    [
        (gap(1), {"rows": [8, 8]}, {"rows": [8]}, "got 16 rows between them"),
        (gap(1), {"digest": 1}, {"digest": 2}, "other inputs"),
        (gap(1), {"drifted": ["w"]}, {}, "on only some of the ranks"),
        (gap(1, name="SGD.param_groups[0]['params'][0]"), {}, {}, "in no distributed model"),
        (gap(1), {"order": 1}, {"order": 2}, "in another order"),
        (gap(1, "loss"), {}, {}, "loss is computed from something that depends on the ranks"),
        (gap(1, "weight"), {"rates": [0.2]}, {"rates": [0.1]}, "learning rate is [0.2] on 2 ranks"),
        (gap(1, "weight"), {}, {}, "same gradients gave another step"),
        (gap(1, "buffer"), {}, {}, "buffer is computed from something that depends on the ranks"),
    ],
)
def test_the_likely_cause_follows_the_evidence(fault, many, one, words):
    report = describe(judge(2, notes([], **many), notes([fault], **one), None), 1)
    assert words in re.sub(r"\s+", " ", report)
    assert report.count("Likely cause") == 1


@pytest.mark.parametrize(("kind", "words"), [("loss", "sw.Loss"), ("buffer", "from each rank's own rows")])
def test_local_batches_are_blamed_and_their_order_is_not(kind, words):
    many = notes([], order=1)
    many.has_local_loss, many.draws_differ_from = True, 1
    report = describe(judge(2, many, notes([gap(1, kind)]), None), 1)
    assert words in re.sub(r"\s+", " ", report)
    assert report.count("Likely cause") == 1


def test_batch_norm_is_blamed_only_where_its_statistics_are_local():
    for is_local in (True, False):
        many, one = notes([]), notes([gap(1)])
        many.has_local_statistics, one.batch_norm = is_local, "Module 1"
        assert ("BatchNorm" in describe(judge(2, many, one, None), 1)) == is_local


def test_measures_of_a_tensor_of_many_pieces():
    generator = torch.Generator().manual_seed(0)
    ours = torch.rand(1500, 1500, generator=generator)
    for theirs in (compare.nudged(ours, 1e-3, generator), ours * 1.001):
        distance = (ours.double() - theirs).norm().item()
        assert compare.measure("weight", "w", ours, theirs).distance == pytest.approx(distance)
        assert (compare.sketch(ours) - compare.sketch(theirs)).norm() < 2 * distance
    noisy = compare.nudged(ours, 1e-3, generator)
    distance = (ours - noisy).norm().item()
    assert (compare.sketch(ours) - compare.sketch(noisy)).norm() == pytest.approx(distance, rel=0.1)
    ours[0, 0] = math.nan
    assert compare.measure("weight", "w", ours, ours.clone()).distance == 0
    assert compare.measure("weight", "w", ours, noisy).distance == math.inf
