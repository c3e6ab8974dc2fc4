"""The `shardwise` command. Commands import torch only once they run, so that help is instant."""

import click

from shardwise.cli.bench import bench
from shardwise.cli.calibrate import calibrate
from shardwise.cli.check import check
from shardwise.cli.demo import demo
from shardwise.cli.doctor import doctor
from shardwise.cli.endings import Commands
from shardwise.cli.export import export
from shardwise.cli.plan import plan
from shardwise.cli.rules import rules
from shardwise.cli.run import run

_EXAMPLES = """\b
Examples:
  shardwise demo
  shardwise run -n 4 train.py --lr 3e-4
  shardwise plan gpt2 --devices 16 --cluster h100
"""


def _show_version(ctx: click.Context, _: click.Parameter, is_asked: bool) -> None:
    if is_asked:
        from shardwise.tools.doctor.findings import installation

        click.echo(f"shardwise {installation().detail}")
        ctx.exit()


@click.group(cls=Commands, epilog=_EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version", is_flag=True, expose_value=False, callback=_show_version, help="Show the version and exit."
)
def main() -> None:
    """Train a single-device PyTorch script on any number of ranks."""


main.add_command(bench)
main.add_command(calibrate)
main.add_command(check)
main.add_command(demo)
main.add_command(doctor)
main.add_command(export)
main.add_command(plan)
main.add_command(rules)
main.add_command(run)
