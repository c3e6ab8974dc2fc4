"""`shardwise check`: runs a script as many times as a verdict takes.

The script runs on N ranks first, and is only *recorded*. Then it runs on one rank, where every tensor is
plain and can be written. That run *replays* the first: it compares each gradient and weight with the recorded
one, and takes the recorded one in its place. So every step starts from the same weights, every optimizer
step from the same gradients, and rounding has no time to grow.

What is left over is rounding if it is tiny. If it is not, a third run replays the first on one rank with
*nudged* weights and gradients, to measure how far this model carries a rounding error.
"""

import signal
import tempfile
from pathlib import Path

import click

from shardwise.launch.job import Script
from shardwise.launch.launcher import launch
from shardwise.launch.supervisor import STOP_SIGNALS
from shardwise.tools.check import guard
from shardwise.tools.check.verdict import MOST_PASSES, Role, RunLog, Undecided, Verdict, judge, needs_noise

_WATCHER = str(Path(__file__).with_name("watcher.py"))


def check_script(
    script: Script, ranks: int, strategy: str | None, backend: str | None, steps: int
) -> Verdict:
    script.check()
    with tempfile.TemporaryDirectory(prefix="shardwise-check-") as folder:
        Path(folder, "began").touch()  # The time, as coarsely as files are stamped with it.

        def run(role: Role, count: int, backend: str | None, purpose: str = "") -> RunLog:
            where = "one rank" if count == 1 else f"{count} ranks"
            click.echo(f"Running {script.name} on {where}{purpose}.", err=True)
            Path(folder, role).mkdir()
            watched = Script(_WATCHER, (folder, role, str(steps), str(ranks), *script.encode()))
            try:
                status = _launch(watched, count, strategy, backend)
            finally:
                guard.restore(Path(folder, role))
            if status:
                raise Undecided(
                    f"{script.name} failed on {where}, so nothing was compared. Mend the error above."
                )
            return RunLog.read(Path(folder, role))

        many = run("recorded", ranks, backend)
        _require_steps(script, many)
        # Left to itself, one rank might take a GPU where the others had too few and ran on the CPU.
        one = run("replay", 1, many.backend)
        nudged = run("nudged", 1, many.backend, " again, to measure rounding") if needs_noise(one) else None
    return judge(ranks, many, one, nudged)


def _launch(watched: Script, ranks: int, strategy: str | None, backend: str | None) -> int:
    """The launcher takes over the signals for good, so they are taken back for the next launch."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        status = launch(watched, ranks, strategy=strategy, backend=backend)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if status - 128 in STOP_SIGNALS:
        raise SystemExit(status)
    return status


def _require_steps(script: Script, log: RunLog) -> None:
    if not log.points:
        raise Undecided(
            f"{script.name} never called sw.distribute, so its ranks do not train together. "
            "Add run = sw.distribute(model, optimizer) before the training loop."
        )
    if all(point.kind == "start" for point in log.points):
        when = f"in {MOST_PASSES:,} backward passes" if log.was_stopped else "before it ended"
        raise Undecided(
            f"{script.name} took no optimizer step {when}, so there is nothing to compare. It must train, "
            "with a torch.optim.Optimizer. If it resumed from a finished run, point it at a fresh folder."
        )
