"""`shardwise rules check`: loads the user's rules, checks them, and writes the report.

Torch is imported only once the progress bar shows.
"""

import collections
import importlib
import json
import runpy
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from shardwise._utils.files import check_writable, write_whole
from shardwise.errors import ShardwiseError, UsageError

if TYPE_CHECKING:
    from shardwise.validate import Counterexample, RuleReport


def check_rules(names: Sequence[str], sources: Sequence[str], dtensor: bool, path: Path | None) -> bool:
    """Prints the report and saves it to `path`. Returns whether no claim is incorrect."""
    if path:
        check_writable(path)
    started = time.perf_counter()
    reports = _run(names, sources, dtensor)
    _show(reports, time.perf_counter() - started)
    if path:
        table = {report.operator: report.to_json() for report in reports}
        write_whole(json.dumps(table, indent=1, allow_nan=False) + "\n", path)
    if any(report.incorrect for report in reports):
        return False
    # DTensor has rules that cannot be simulated here. One of ours that never ran must not pass for checked.
    unchecked = [report for report in reports if report.ruled and not report.samples]
    if unchecked and not (dtensor and any(report.samples for report in reports)):
        listed = ", ".join(report.operator for report in unchecked)
        raise UsageError(f"Nothing was checked for {listed}. {unchecked[0].note}")
    return True


def _run(names: Sequence[str], sources: Sequence[str], dtensor: bool) -> list["RuleReport"]:

    console = Console(stderr=True)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Loading torch", total=None)
        import torch

        from shardwise import validate

        torch.set_num_threads(1)  # The tensors are tiny, so threads only wait for each other.
        added = _load(sources)
        operators = validate.select(names or added, dtensor=dtensor)
        reports = []
        for done, op in enumerate(operators):
            progress.update(task, description=f"{op!s:.40}".ljust(40), completed=done, total=len(operators))
            if not console.is_terminal and done and done % 50 == 0:
                click.echo(f"Checked {done} of {len(operators)} operators.", err=True)
            reports.append(validate.check(op, dtensor=dtensor))
    return reports


def _load(sources: Sequence[str]) -> list[str]:
    """Runs the user's files and modules. Returns the operators that they give rules to."""
    from shardwise.rules.registry import registered

    before = registered()
    for source in sources:
        is_file = source.endswith(".py")
        if is_file and not Path(source).is_file():
            raise UsageError(f"There is no file {source}. Give --load a Python file or a module's name.")
        sys.path.insert(0, str(Path(source).resolve().parent if is_file else Path.cwd()))  # As in `python`.
        try:
            runpy.run_path(source) if is_file else importlib.import_module(source)
        except ShardwiseError:
            raise
        except Exception as error:
            raise UsageError(
                f"Loading {source} raised {error!r}. Check that it runs under python."
            ) from error
    added = [str(op) for op, entry in registered().items() if before.get(op) is not entry]
    if sources and not added:
        raise UsageError(
            f"{' and '.join(sources)} registered no rule. Call shardwise.rules.register at its top level."
        )
    return added


# --- The report ---


_LISTED = 40  # With more operators than this, only those that are not validated get a row.
_WIDEST = 240  # Characters of one tensor in a counterexample.


def _show(reports: list["RuleReport"], seconds: float) -> None:
    from shardwise.validate import Status

    few = len(reports) <= _LISTED
    rows = [r for r in reports if few or r.status is not Status.VALIDATED]
    width = max((len(r.operator) for r in rows), default=0) + 1
    if rows:
        click.secho(f"{'operator':{max(width, 9)}} samples  correct  incorrect  missing  status", bold=True)
    for r in rows:
        counts = f"{r.samples:7}  {r.correct:7}  {len(r.incorrect):9}  {len(r.missing):7}"
        colour = {Status.VALIDATED: "green", Status.INCORRECT: "red"}.get(r.status, "yellow")
        click.echo(f"{r.operator:{max(width, 9)}} {counts}  {click.style(r.status, fg=colour)}")

    if len(reports) == 1 and reports[0].rule:
        click.echo(f"\nFor {reports[0].rule}")
    for report in reports:
        for counterexample in report.incorrect[: 4 if few else 1]:
            _show_counterexample(report.operator, counterexample)
        if few and len(report.incorrect) > 4:
            click.echo(f"\n{report.operator} has {len(report.incorrect) - 4} more; --json saves them all.")
        if few and report.missing:
            click.secho(f"\nMissing from {report.operator}:", fg="yellow")
            for missing in sorted(report.missing, key=lambda m: m.kind is not None)[:8]:
                click.echo(f"  {missing.strategy}  ({missing.kind or 'could be added'}) on {missing.call}")
            if len(report.missing) > 8:
                click.echo(f"  and {len(report.missing) - 8} more; --json saves them all")
    for note in dict.fromkeys(r.note for r in reports if r.note):
        click.echo(f"\n{', '.join(r.operator for r in reports if r.note == note)}: {note}")
    _show_totals(reports, seconds)


def _show_totals(reports: list["RuleReport"], seconds: float) -> None:
    statuses = collections.Counter(report.status for report in reports)
    correct = sum(report.correct for report in reports)
    incorrect = sum(len(report.incorrect) for report in reports)
    kinds = [missing.kind for report in reports for missing in report.missing]
    unexplained = f" ({kinds.count(None)} could be added)" if None in kinds else ""
    click.echo(
        f"\nOperators: {', '.join(f'{count} {status}' for status, count in statuses.most_common())}.\n"
        f"Combinations: {correct:,} correct, {incorrect:,} incorrect, {len(kinds):,} missing{unexplained}, "
        f"in {seconds:.0f} s."
    )


def _show_counterexample(operator: str, found: "Counterexample") -> None:
    def short(values: Any) -> str:
        text = str(values)
        return text if len(text) <= _WIDEST else f"{text[:_WIDEST]}..."

    click.secho(f"\nIncorrect for {operator}: {found.strategy}", fg="red", bold=True)
    click.echo(f"  {found.call}{f' on {found.ranks} ranks' if found.ranks else ''}: {found.problem}")
    for operand, pieces in enumerate(found.pieces):
        for rank, piece in enumerate(pieces):
            click.echo(f"  operand {operand} on rank {rank}: {short(piece)}")
    if found.expected is not None:
        click.echo(f"  one device gives: {short(found.expected)}\n  the ranks give:   {short(found.got)}")
