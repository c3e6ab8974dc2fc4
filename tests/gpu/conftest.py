"""Ends the output with what these tests ran on, and with the benchmark's figures."""

import torch

from tests.comm.test_conformance import NOT_ON_GLOO
from tests.gpu.ranks import HAS_NCCL


def pytest_terminal_summary(terminalreporter):
    reports = [
        report
        for outcome in ("passed", "failed", "error")
        for report in terminalreporter.getreports(outcome)
        if report.nodeid.startswith("tests/gpu/")
    ]
    if not reports:
        return
    terminalreporter.section("tests/gpu")
    for report in reports:
        if figures := dict(getattr(report, "user_properties", ())).get("benchmark"):
            terminalreporter.line(figures)
    if HAS_NCCL:
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
        terminalreporter.line(f"Ran on {gpus}, with NCCL {nccl} and torch {torch.__version__}.", bold=True)
    else:
        terminalreporter.line(
            "NOTHING RAN ON A GPU: torch sees none that NCCL can use. Gloo stood in for NCCL, on the CPU. "
            "CUDA's streams, waits for the device and NCCL itself were not tested, "
            f"nor were {' and '.join(sorted(NOT_ON_GLOO))}.",
            bold=True,
            yellow=True,
        )
