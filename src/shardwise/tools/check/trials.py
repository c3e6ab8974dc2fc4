"""Runs the script as many times as a verdict takes."""

import signal
import tempfile
from pathlib import Path

import click

from shardwise.launch.job import Script
from shardwise.launch.launcher import launch
from shardwise.launch.supervisor import STOP_SIGNALS
from shardwise.tools.check import guard
from shardwise.tools.check.notes import MOST_PASSES, Notes, Role, Undecided
from shardwise.tools.check.verdict import Verdict, judge, needs_noise

_RUNNER = str(Path(__file__).with_name("runner.py"))


def compare(script: Script, ranks: int, strategy: str | None, backend: str | None, steps: int) -> Verdict:
    script.check()
    with tempfile.TemporaryDirectory(prefix="shardwise-check-") as folder:
        Path(folder, "began").touch()  # The time, as coarsely as files are stamped with it.

        def run(role: Role, ranks: int, backend: str | None, purpose: str = "") -> Notes:
            where = "one rank" if ranks == 1 else f"{ranks} ranks"
            click.echo(f"Running {script.name} on {where}{purpose}.", err=True)
            Path(folder, role).mkdir()
            runner = Script(_RUNNER, (folder, role, str(steps), *script.encode()))
            try:
                status = _launch(runner, ranks, strategy, backend)
            finally:
                guard.restore(Path(folder, role))
            if status:
                raise Undecided(
                    f"{script.name} failed on {where}, so nothing was compared. Mend the error above."
                )
            return Notes.read(Path(folder, role))

        many = run("recorded", ranks, backend)
        _require_steps(script, many)
        # Left to itself, one rank might take a GPU where the others had too few and ran on the CPU.
        one = run("following", 1, many.backend)
        nudged = run("nudged", 1, many.backend, " again, to measure rounding") if needs_noise(one) else None
    return judge(ranks, many, one, nudged)


def _launch(runner: Script, ranks: int, strategy: str | None, backend: str | None) -> int:
    """The launcher takes over the signals for good, so they are taken back for the next launch."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        status = launch(runner, ranks, strategy=strategy, backend=backend)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if status - 128 in STOP_SIGNALS:
        raise SystemExit(status)
    return status


def _require_steps(script: Script, notes: Notes) -> None:
    if not notes.moments:
        raise Undecided(
            f"{script.name} never called sw.distribute, so its ranks do not train together. "
            "Add run = sw.distribute(model, optimizer) before the training loop."
        )
    if all(moment.kind == "start" for moment in notes.moments):
        when = f"in {MOST_PASSES:,} backward passes" if notes.was_stopped else "before it ended"
        raise Undecided(
            f"{script.name} took no optimizer step {when}, so there is nothing to compare. It must train, "
            "with a torch.optim.Optimizer. If it resumed from a finished run, point it at a fresh folder."
        )
