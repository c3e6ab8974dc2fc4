"""`shardwise check`."""

import click

from shardwise.comm import BACKENDS
from shardwise.errors import ShardwiseError, UsageError

_EXAMPLES = """\b
Examples:
  shardwise check -n 2 train.py --lr 3e-4
  shardwise check -n 4 --strategy dp=2,fsdp=2 --steps 10 -m package.train
"""

_DIFFERS, _MISUSED, _UNDECIDED = 1, 2, 3


# Options end at SCRIPT: whatever follows is the script's, even --help.
@click.command(epilog=_EXAMPLES, context_settings={"allow_interspersed_args": False})
@click.option("-n", "--ranks", type=click.IntRange(2), default=2, metavar="N", help="Default: 2.")
@click.option("--strategy", metavar="S", help="As for shardwise run.")
@click.option(
    "--backend",
    # Threads would share Python's and NumPy's generators, and the hooks that watch the script.
    type=click.Choice([backend for backend in BACKENDS if backend != "threads"]),
    help="Default: the fastest that fits.",
)
@click.option("--steps", type=click.IntRange(1), default=3, metavar="N", help="Steps to compare. Default: 3.")
@click.option("-m", "--module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="SCRIPT [ARGS]...")
def check(
    command: tuple[str, ...], ranks: int, strategy: str | None, backend: str | None, steps: int, module: bool
) -> None:
    """Compare a script's first steps on N ranks and on one.

    Everything after SCRIPT is passed to it untouched. The exit status is 0 if the two agree,
    1 if they differ, and 3 if the check could not be made.
    """
    from shardwise.launch.script import Script
    from shardwise.tools.check.report import describe
    from shardwise.tools.check.trials import compare

    try:
        if not command:
            raise UsageError("Name the script to check, as in 'shardwise check -n 2 train.py'.")
        verdict = compare(Script(command[0], command[1:], module), ranks, strategy, backend, steps)
    except (ShardwiseError, OSError) as error:  # Left alone, these would exit as a difference does.
        click.echo(f"Error: {error}", err=True)
        raise SystemExit(_MISUSED if isinstance(error, UsageError) else _UNDECIDED) from None
    click.echo(describe(verdict, steps))
    raise SystemExit(_DIFFERS if verdict.differs else 0)
