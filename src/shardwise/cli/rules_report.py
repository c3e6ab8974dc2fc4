"""What `shardwise rules check` prints."""

import collections
from typing import Any

import click

from shardwise.validate.checking import Counterexample, Report, Status

_LISTED = 40  # with more operators than this, only those that need a word get a row
_WIDEST = 240  # characters of one tensor in a counterexample


def show(reports: list[Report], seconds: float) -> None:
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


def _show_totals(reports: list[Report], seconds: float) -> None:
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


def _show_counterexample(operator: str, found: Counterexample) -> None:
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
