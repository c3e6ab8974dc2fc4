"""`shardwise demo`."""

import click

from shardwise.cli.options import backend_option, ranks_option
from shardwise.cli.ranks import as_rank, check_size, count_devices, in_job, start_ranks

_EXAMPLES = """\b
Examples:
  shardwise demo
  shardwise demo -n 4 --strategy dp=2,fsdp=2 --backend gloo --steps 1000
"""


@click.command(epilog=_EXAMPLES)
@ranks_option
@click.option("--strategy", metavar="S", help="As for shardwise run. Default: zero3.")
@backend_option
@click.option("--steps", type=click.IntRange(1, 10**9), default=300, metavar="N", help="Default: 300.")
def demo(ranks: int | None, strategy: str | None, backend: str | None, steps: int) -> None:
    """Train a small transformer on all local cores or GPUs.

    It learns from Python's own reference manual, so nothing is downloaded.
    """
    if not in_job():
        start_ranks(ranks or count_devices(backend)[0], backend, strategy)
    with as_rank():
        _train(ranks, strategy, backend, steps)


def _train(ranks: int | None, strategy: str | None, backend: str | None, steps: int) -> None:
    import torch

    import shardwise as sw
    from shardwise.tools.demo import (
        TinyGPT,
        datasets,
        make_optimizer,
        print_header,
        print_progress,
        print_sample,
        print_summary,
        sample,
        train,
        validate,
    )

    torch.manual_seed(0)
    training_set, validation_set = datasets()
    model = TinyGPT()
    optimizer = make_optimizer(model)

    with sw.distribute(model, optimizer, strategy, backend=backend) as run:
        check_size(ranks, run.world_size)
        print_header(run, model, training_set)
        before = validate(run, validation_set)
        last = print_progress(run, train(run, optimizer, training_set, steps), steps)
        print_summary(run, last, before, validate(run, validation_set))
        with run.gathered():
            print_sample(run, sample(model, run.device))
