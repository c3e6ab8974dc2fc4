"""`shardwise rules check`."""

import importlib
import json
import runpy
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from shardwise.cli.options import OUTPUT_FILE
from shardwise.errors import ShardwiseError, UsageError

if TYPE_CHECKING:
    from shardwise.validate import Report


@click.group()
def rules() -> None:
    """Inspect the operators' sharding rules.

    \b
    Examples:
      shardwise rules check nansum
      shardwise rules check nansum --dtensor
      shardwise rules check --json report.json
    """


@rules.command()
@click.argument("names", metavar="[OP]...", nargs=-1)
@click.option("--dtensor", is_flag=True, help="Check torch's DTensor rules in place of ours.")
@click.option(
    "--load",
    "sources",
    metavar="FILE.py|MODULE",
    multiple=True,
    help="Import this first. With no OP, check the rules that it registers.",
)
@click.option("--json", "path", type=OUTPUT_FILE, help="Save the full report.")
def check(names: tuple[str, ...], dtensor: bool, sources: tuple[str, ...], path: Path | None) -> None:
    """Prove sharding rules by running them on simulated ranks.

    Each OP is an operator such as nansum, sum.dim_IntList or mylib.gate; none means all. A claim is
    correct or incorrect, and a true strategy that is not claimed is missing. Exits 1 if any is incorrect.

    \b
    Examples:
      shardwise rules check nansum mm
      shardwise rules check --load my_operator.py
    """
    from shardwise._utils.files import check_writable, write_whole

    if path:
        check_writable(path)
    started = time.perf_counter()
    reports = _run(names, sources, dtensor)
    from shardwise.cli.rules_report import show  # Only now, since it brings torch.

    show(reports, time.perf_counter() - started)
    if path:
        table = {report.operator: report.to_json() for report in reports}
        write_whole(json.dumps(table, indent=1, allow_nan=False) + "\n", path)
    if any(report.incorrect for report in reports):
        sys.exit(1)
    # DTensor has rules that cannot be simulated here. One of ours that never ran must not pass for checked.
    unchecked = [report for report in reports if report.ruled and not report.samples]
    if unchecked and not (dtensor and any(report.samples for report in reports)):
        listed = ", ".join(report.operator for report in unchecked)
        raise UsageError(f"Nothing was checked for {listed}. {unchecked[0].note}")


def _run(names: Sequence[str], sources: Sequence[str], dtensor: bool) -> list["Report"]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Loading torch", total=None)
        import torch

        from shardwise import validate

        torch.set_num_threads(1)  # the tensors are tiny, so threads only wait for each other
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
        sys.path.insert(0, str(Path(source).resolve().parent if is_file else Path.cwd()))  # as `python` would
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
