"""Shows what calibration found."""

from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Table

from shardwise._utils.units import plural
from shardwise.comm.communicator import Communicator
from shardwise.cost import Cluster, format_bytes
from shardwise.cost.cluster import Link, Processor

_UNSTEADY = 0.15


def announce(comm: Communicator) -> None:
    ranks = plural(comm.world_size, "rank")
    print(
        f"Measuring {ranks} on {comm.device.type}, backend {comm.backend}, for about half a minute.",
        flush=True,
    )


def show(cluster: Cluster, ranks: int, unsteadiness: float) -> None:
    console = Console(markup=False, highlight=False)
    console.print(_device(cluster), _kernels(cluster.compute))
    per_node = cluster.devices_per_node
    if links := [cluster.link] * (per_node > 1) + [cluster.network] * (ranks > per_node):
        console.print(_links(links))
    if unsteadiness > _UNSTEADY:
        print(
            f"The speed varied by {unsteadiness:.0%}. If other programs were busy, calibrate again when idle."
        )


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD)
    for header in others:
        table.add_column(header, justify="right")
    return table


def _device(cluster: Cluster) -> Table:
    compute, table = cluster.compute, _table("each rank", "")
    table.add_row("memory", format_bytes(cluster.memory))
    table.add_row("memory bandwidth", _rate(compute.bandwidth, "B/s"))
    for dtype, peak in asdict(compute.flops).items():
        table.add_row(f"{dtype} products", _rate(peak, "FLOP/s"))
    table.add_row("a tiny operator", _microseconds(compute.launch))
    return table


def _kernels(compute: Processor) -> Table:
    table = _table("kernels", "fp32 FLOP/s", "fp32 B/s", "bf16 FLOP/s", "bf16 B/s")
    columns = (asdict(compute.full), compute.flops.fp32), (asdict(compute.half), compute.flops.bf16)
    for name in columns[0][0]:
        counts_flops = name in ("matmul", "convolution", "depthwise", "attention")
        cells = []
        for kernels, peak in columns:
            cells.append(_rate(peak / kernels[name]["arithmetic"]) if counts_flops else "")
            cells.append(_rate(compute.bandwidth / kernels[name]["traffic"]))
        table.add_row(name, *cells)
    return table


def _links(links: list[Link]) -> Table:
    table = _table("collectives", *(link.name for link in links))
    table.add_row("a call", *(_microseconds(link.launch) for link in links))
    table.add_row("a hop", *(_microseconds(link.latency) for link in links))
    for kind in asdict(links[0].efficiency):
        table.add_row(
            kind, *(_rate(link.bandwidth * getattr(link.efficiency, kind), "B/s") for link in links)
        )
    return table


def _rate(rate: float, unit: str = "") -> str:
    prefix, scale = ("T", 1e12) if rate >= 1e12 else ("G", 1e9) if rate >= 1e9 else ("M", 1e6)
    return f"{rate / scale:,.1f} {prefix}{unit}"


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} us"
