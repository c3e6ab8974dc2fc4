"""`shardwise export`."""

import warnings

import click

from shardwise.cli.options import parse_size
from shardwise.errors import ShardwiseWarning

_EXAMPLES = """\b
Examples:
  shardwise export ckpt model
  shardwise export ckpt/save-000012 model --max-shard-size 2G
"""


@click.command(epilog=_EXAMPLES)
@click.argument("checkpoint")
@click.argument("output")
@click.option(
    "--max-shard-size", type=parse_size, default="5G", metavar="SIZE", help="Of one file. Default: 5G."
)
@click.option(
    "--overwrite", is_flag=True, help="Replace another model's weights and configuration in OUTPUT."
)
def export(checkpoint: str, output: str, max_shard_size: int, overwrite: bool) -> None:
    """Write a checkpoint's weights as ordinary safetensors.

    CHECKPOINT is the folder that run.save was given, or one save in it. OUTPUT is a folder. An earlier
    export there is replaced. If it holds another model, the export goes beside it, and the status is 1.
    """
    from shardwise.checkpoint.export import export_checkpoint
    from shardwise.checkpoint.folder import as_path

    with warnings.catch_warnings():
        warnings.simplefilter("always", ShardwiseWarning)
        warnings.showwarning = lambda message, *_: click.echo(f"Warning: {message}", err=True)
        source = export_checkpoint(as_path(checkpoint), as_path(output), max_shard_size, overwrite=overwrite)
    click.echo(f"Exported {source.name} to {output}")
