"""`shardwise plan`."""

import os
from pathlib import Path
from typing import Any

import click

from shardwise.cli.options import OUTPUT_FILE
from shardwise.errors import UsageError
from shardwise.plan.plan import SCHEDULES

_EXAMPLES = """\b
Examples:
  shardwise plan meta-llama/Meta-Llama-3-8B --mesh 32x8 --cluster h100 --batch 64 --seq 8192
  shardwise plan ./model --devices 64 --cluster a100 --memory 40GiB --html plan.html
  shardwise plan train.py:build --mesh pp=2,dp=4 --json plan.json
"""
_COUNT = click.IntRange(1, 1 << 24)


@click.command(epilog=_EXAMPLES)
@click.argument("model")
@click.option("--mesh", metavar="SIZES", help="Such as 32x8, or pp=4,dp=8,tp=8 for a pipeline.")
@click.option("--devices", type=int, metavar="N", help="In place of --mesh: rank the meshes of N devices.")
@click.option(
    "--cluster", default="local", metavar="NAME", help="a100, h100, b200, a file, or by default local."
)
@click.option("--batch", type=_COUNT, metavar="B", help="Rows of the global batch. Default: one per device.")
@click.option(
    "--seq", type=_COUNT, metavar="T", help="Tokens in a row. Default: 1024, if the model takes that."
)
@click.option("--image-size", type=_COUNT, metavar="PIXELS", help="Default: the model's own, or else 224.")
@click.option("--memory", metavar="SIZE", help="Of each device, such as 40GiB. Default: all that it has.")
@click.option(
    "--precision",
    type=click.Choice(["fp32", "bf16", "fp16"], case_sensitive=False),
    help="To compute in. Default: bf16 on GPUs.",
)
@click.option(
    "--optimizer-states", default=2, metavar="N", help="For each parameter. Default: 2, as in Adam."
)
@click.option(
    "--pin",
    "pins",
    multiple=True,
    metavar="GLOB=LAYOUT",
    help="A resting layout, such as '*.q_proj.weight=*,S0'. Repeatable.",
)
@click.option("--inputs", metavar="LAYOUT", help="The batch's layout, such as S0,R.")
@click.option("--micro-batches", type=_COUNT, metavar="N", help="Default: the planner's choice.")
@click.option("--recompute/--no-recompute", default=None, help="Every block, or none. Default: as needed.")
@click.option(
    "--schedule",
    type=click.Choice(SCHEDULES, case_sensitive=False),
    help="Of a pipeline. Default: the quickest.",
)
@click.option("--cut", "cuts", multiple=True, metavar="MODULE", help="Begin a stage here. Repeatable.")
@click.option("--seeded/--full", default=None, help="The search. Default: seeded from three axes up.")
@click.option("--radius", type=int, metavar="N", help="Of a seeded search, in axes. Default: 1.")
@click.option("--lp", "relax", is_flag=True, help="Solve the LP relaxation, and fail if it is fractional.")
@click.option("--json", "plan_path", type=OUTPUT_FILE, help="Save the plan, to run as a strategy.")
@click.option("--html", "page_path", type=OUTPUT_FILE, help="Save the report as one page, with charts.")
def plan(
    model: str,
    cluster: str,
    batch: int | None,
    seq: int | None,
    image_size: int | None,
    plan_path: Path | None,
    page_path: Path | None,
    **options: Any,
) -> None:
    """Find how to shard a model, with no GPU and no weights.

    MODEL is a Hugging Face name, a folder with a config.json, or file.py:function. The function returns a
    model, or (model, loss_fn, batch), and is given `batch` and `seq` if it takes them.
    """
    from shardwise._utils.files import write_whole
    from shardwise.cost import load_cluster
    from shardwise.planner import solve
    from shardwise.planner.api import Arguments
    from shardwise.tools.plan.progress import working
    from shardwise.tools.plan.source import Sizes, source_of

    options |= {"pins": _pins(options["pins"]), "cuts": options["cuts"] or None}
    arguments = Arguments(**options)
    _check_outputs([path for path in (plan_path, page_path) if path], model, cluster)
    with working() as progress:
        progress.begin("Reading the model")
        source, machines = source_of(model), load_cluster(cluster)
        if machines.device == "cuda":
            options["precision"] = options["precision"] or "bf16"
        devices = mesh.size if (mesh := arguments.given_mesh) else options["devices"]
        step = source.build(Sizes(devices, batch, seq, image_size))
        progress.begin("Planning")
        report = solve(*step, cluster=machines, progress=progress.meshes, **options)
        if plan_path:
            report.plan.save(plan_path)
        if page_path:
            progress.begin("Exploring time against memory")
            write_whole(report.html(), page_path)
    from shardwise.planner.display.text import text_of  # Only now, since it brings torch.

    click.echo(text_of(report, lambda line: click.style(line, bold=True)))
    for what, path in (("plan", plan_path), ("report", page_path)):
        if path:
            click.echo(f"Saved the {what} to {path}", err=True)


def _pins(texts: tuple[str, ...]) -> dict[str, str]:
    pins: dict[str, str] = {}
    for text in texts:
        glob, _, layout = map(str.strip, text.rpartition("="))
        if not glob or not layout:
            raise UsageError(
                f"Cannot read the pin {text!r}. Write GLOB=LAYOUT, as in '*.q_proj.weight=R,S0'."
            )
        if pins.setdefault(glob, layout) != layout:
            raise UsageError(f"The pins of {glob!r} conflict: {pins[glob]} and {layout}. Drop one.")
    return pins


def _check_outputs(paths: list[Path], model: str, cluster: str) -> None:
    from shardwise._utils.files import check_writable, resolved

    read = (model, os.path.join(model, "config.json"), model.rpartition(":")[0], cluster)
    taken = set(filter(os.path.isfile, map(resolved, read)))
    for path in paths:
        if resolved(path) in taken:
            raise UsageError(f"Cannot write {path}: this command already uses that file. Choose another.")
        taken.add(resolved(path))
        check_writable(path)
