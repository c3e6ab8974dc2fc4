"""A script that trains with checkpoints, is killed or stopped as the test says, and logs what it does.

Usage: survivor.py STEPS [KILLS]. With KILLS, a seeded schedule has one rank kill itself in each of the
first KILLS rounds. Without, it holds each step until the file `allowed` names a later one.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch

import shardwise as sw
from tests.checkpoint.legs import BATCH, SEED, Course, ending

PHASES = ["training", "saving", "committing", "pruning", "training", "loading"]


class Assassin:
    """Kills this process at the n-th call of any function in a phase, whichever thread makes it."""

    def __init__(self, kills):
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        dice = random.Random(attempt)
        self.phase = PHASES[attempt % len(PHASES)] if attempt < kills else None
        victim = dice.randrange(int(os.environ["WORLD_SIZE"]))
        self.is_victim = int(os.environ["RANK"]) == (0 if self.phase in ("committing", "pruning") else victim)
        self.spared, self.fraction = dice.randrange(2) if self.phase != "loading" else 0, dice.random()

    def lie_in_wait(self, phase, owner, name, calls):
        """Lets `spared` calls of `owner.name` pass, and strikes in the next, among its first `calls`."""
        if phase != self.phase or not self.is_victim:
            return
        original, left = getattr(owner, name), int(self.fraction * calls)

        def count(*_):
            nonlocal left
            if (left := left - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)

        def wrapped(*args, **kwargs):
            self.spared -= 1
            if self.spared < 0:
                sys.setprofile(count)  # It stays on, so the rank dies even if this call is a short one.
            return original(*args, **kwargs)

        setattr(owner, name, wrapped)


def arm(kills):
    from shardwise.checkpoint import folder, shard_file

    assassin = Assassin(kills)
    assassin.lie_in_wait("training", sw.Run, "backward", 23_000)
    assassin.lie_in_wait("saving", shard_file, "write_tensors", 4000)
    assassin.lie_in_wait("committing", folder.Draft, "commit", 600)
    assassin.lie_in_wait("pruning", folder, "remove", 200)
    assassin.lie_in_wait("loading", sw.Run, "load", 150_000)


def is_allowed(step):
    return step < int(Path("allowed").read_text() or 0)


def main(steps, kills=None):
    if kills:
        arm(kills)
    course = Course()
    model, optimizer, scheduler = course.build()
    run = sw.distribute(model, optimizer, timeout=60)
    batches = run.batches(course.samples(), BATCH, shuffle=True, seed=SEED)
    state = {"batches": batches, "scheduler": scheduler}
    # The log is part of the checkpoint, so it tells of just those steps that the final weights have seen.
    log = run.load("ckpt", state, missing_ok=True) or {"losses": [], "samples": [], "sizes": []}
    run.should_stop()
    run.print(json.dumps({"world": run.world_size, "step": len(log["losses"])}))

    while (step := len(log["losses"])) < steps:
        if run.should_stop():
            run.save("ckpt", state | log)
            return
        if not kills and not all(run.comm.exchange(is_allowed(step))):
            time.sleep(0.05)
            continue
        batch = next(iter(batches))
        log["losses"].append(run.backward(course.loss, batch).item())
        log["samples"].append(run.gather(batch[0]).tolist())
        log["sizes"].append(run.world_size)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if kills or step % 4 == 3:
            run.save("ckpt", state | log, background=step % 2 == 1, keep=2)
        if not kills:
            run.print(json.dumps({"done": step + 1}))

    result = log | ending(run.full_state_dict(), model, optimizer)
    if run.rank == 0:
        torch.save(result, "result.pt")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
