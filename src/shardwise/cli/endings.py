"""How a command ends when it cannot go on: with one message and an exit status, and no traceback."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from shardwise.errors import ShardwiseError, UsageError

_FAILED, _MISUSED = 1, 2
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # As a shell reports SIGINT and SIGPIPE.


class Commands(click.Group):
    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        # A terminal that lacks a character, as in a file's name, must not cost the user a whole report.
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
            sys.stdout.reconfigure(errors="backslashreplace")
        with _explained():
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> object:
        with _explained():
            return super().invoke(ctx)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ShardwiseError as error:
        click.echo(f"Error: {error}", err=True)
        raise SystemExit(_MISUSED if isinstance(error, UsageError) else _FAILED) from None
    except KeyboardInterrupt as error:
        # The cause tells a launcher that this rank is not to blame.
        raise SystemExit(_INTERRUPTED) from error
    except BrokenPipeError:
        _drop_unwritable_output()
        raise SystemExit(_PIPE_CLOSED) from None
    except OSError as error:  # Such as a full disk, or a name that is too long.
        _drop_unwritable_output()
        click.echo(f"Error: {error}", err=True)
        raise SystemExit(_FAILED) from None


def _drop_unwritable_output() -> None:
    """Python would try it again as it exits, and complain."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
