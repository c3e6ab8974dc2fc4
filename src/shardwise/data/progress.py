"""Shows how far a pass over a dataset's files has come."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_SECONDS_A_LINE = 10.0


@contextlib.contextmanager
def showing_progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the bytes that are done. A terminal gets a bar, and a log gets lines."""
    from rich.console import Console
    from rich.filesize import decimal
    from rich.progress import DownloadColumn, Progress

    console, due = Console(stderr=True), time.monotonic() + _SECONDS_A_LINE
    progress = Progress(
        *Progress.get_default_columns(),
        DownloadColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = progress.add_task(title, total=total)

    def show(done: int) -> None:
        nonlocal due
        progress.update(task, completed=done)
        if not console.is_terminal and time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_A_LINE
            share = done / max(total, done, 1)
            print(f"shardwise: {title}: {share:.0%} of {decimal(total)}", file=sys.stderr, flush=True)

    with progress if console.is_terminal else contextlib.nullcontext():
        yield show
