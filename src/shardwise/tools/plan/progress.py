"""Says on stderr what the command is doing, and what it warns of."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from shardwise.errors import ShardwiseWarning

if TYPE_CHECKING:
    from rich.progress import Progress

_EVERY = 10  # meshes, where there is no terminal


class Reporter:
    def __init__(self, bar: "Progress | None") -> None:
        self._bar = bar

    def begin(self, work: str) -> None:
        if self._bar:
            for task in self._bar.task_ids:
                self._bar.remove_task(task)
            self._bar.add_task(work, total=None)

    def meshes(self, done: int, total: int) -> None:
        if self._bar:
            description = f"Planning mesh {done + 1} of {total}"
            self._bar.update(self._bar.task_ids[0], description=description, completed=done, total=total)
        elif done and done % _EVERY == 0:
            click.echo(f"Planned {done} of {total} meshes.", err=True)


@contextlib.contextmanager
def working() -> Iterator[Reporter]:
    said = set()

    def show(message: Warning | str, *_: object) -> None:
        if str(message) not in said:
            said.add(str(message))
            print(f"Warning: {message}", file=sys.stderr)  # which the bar redirects to above itself

    with warnings.catch_warnings(), _bar() if sys.stderr.isatty() else contextlib.nullcontext() as bar:
        warnings.simplefilter("always", ShardwiseWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        yield Reporter(bar)


def _bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = ("{task.description}", BarColumn(), TimeElapsedColumn())
    return Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4)
