"""One training, cut into legs. Each leg builds everything anew, as a restarted script would."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.utils.data import default_collate

import shardwise as sw
from shardwise.data.sampler import shuffled
from tests.training.models import NET, Task
from tests.training.parity import adamw, distance

BATCH, SEED = 4, 5


@dataclass
class Course:
    task: Task = field(default_factory=lambda: NET)
    optimizer: Callable = lambda model: adamw(model.parameters())
    before_step: Callable = lambda model, optimizer, step: None
    options: dict = field(default_factory=dict)
    background: bool = False

    def build(self, seed=0):
        torch.manual_seed(seed)
        model = self.task.build()
        optimizer = self.optimizer(model)
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)

    def samples(self):
        return list(enumerate(self.task.samples()))

    def loss(self, model, batch):
        return self.task.loss(model, batch[1])


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def leg(course, strategy, folder, until):
    """Resumes from `folder`, trains up to step `until`, and saves. With no folder, it is an unbroken run."""
    resuming = folder is not None and folder.exists()
    model, optimizer, scheduler = course.build(seed=99 if resuming else 0)  # The load must undo this.
    with sw.distribute(model, optimizer, strategy, timeout=60, **course.options) as run:
        batches = run.batches(course.samples(), BATCH, shuffle=True, seed=SEED)
        state = {"batches": batches, "scheduler": scheduler}
        step = run.load(folder, state)["step"] if resuming else 0
        trace = {"losses": [], "samples": []}
        while step < until:
            for batch in batches:
                course.before_step(model, optimizer, step)
                trace["losses"].append(run.backward(course.loss, batch).item())
                trace["samples"].append(run.gather(batch[0]).tolist())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                if (step := step + 1) == until:
                    break
        if folder:
            run.save(folder, state | {"step": step}, background=course.background)
        trace["scale"] = run.loss_scale, run.skipped_steps
        return trace | ending(run.full_state_dict(), model, optimizer)


def oracle(course, until):
    """The same training in one plain process."""
    model, optimizer, scheduler = course.build()
    samples = course.samples()
    orders = [shuffled(range(len(samples)), len(samples), SEED, epoch) for epoch in range(until)]
    steps = [order[at : at + BATCH] for order in orders for at in range(0, len(samples), BATCH)][:until]
    trace = {"losses": [], "samples": steps}
    for step, indices in enumerate(steps):
        course.before_step(model, optimizer, step)
        loss = course.loss(model, default_collate([samples[index] for index in indices]))
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        trace["losses"].append(loss.item())
    return trace | ending(model.state_dict(), model, optimizer)


def ending(weights, model, optimizer):
    return {
        "weights": {name: whole(value) for name, value in weights.items()},
        "optimizer": {
            f"{name} {key}": whole(value)
            for name, parameter in model.named_parameters()
            for key, value in optimizer.state.get(parameter, {}).items()
        },
    }


def joined(traces):
    return traces[-1] | {key: [each for t in traces for each in t[key]] for key in ("losses", "samples")}


def assert_matches(actual, expected, tolerance=1e-5):
    assert actual["samples"] == expected["samples"]
    torch.testing.assert_close(actual["losses"], expected["losses"], rtol=tolerance, atol=0)
    assert distance(actual["weights"], expected["weights"]) <= tolerance
    # Apart, since the step counts would dwarf the rest.
    for counts in (True, False):
        both = (
            {key: value for key, value in trace["optimizer"].items() if key.endswith(" step") == counts}
            for trace in (actual, expected)
        )
        assert distance(*both) <= tolerance


def on_threads(ranks, fn):
    return sw.spawn(fn, ranks, "threads", timeout=60)


@contextlib.contextmanager
def trained(strategy="zero3", steps=1, course=None, seed=0):
    """A run, its model and its optimizer, a few steps in."""
    course = course or Course()
    model, optimizer, _ = course.build(seed)
    with sw.distribute(model, optimizer, strategy, timeout=60) as run:
        for _, batch in zip(range(steps), run.batches(course.samples(), BATCH), strict=False):
            run.backward(course.loss, batch)
            optimizer.step()
            optimizer.zero_grad()
        yield run, model, optimizer


@contextlib.contextmanager
def edited_manifest(checkpoint):
    """The contents of a manifest, which are written back with a checksum that matches."""
    document = json.loads((checkpoint / "manifest.json").read_text())
    yield document["contents"]
    text = json.dumps(document["contents"], sort_keys=True, separators=(",", ":"))
    document["sha256"] = hashlib.sha256(text.encode()).hexdigest()
    (checkpoint / "manifest.json").write_text(json.dumps(document))


def snapshot(run, model, optimizer):
    return ending(run.full_state_dict(), model, optimizer)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
