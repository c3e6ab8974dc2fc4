"""This process's memory and this host's GPUs, found without importing torch."""

import os
import subprocess
import sys

import psutil

from shardwise.errors import ShardwiseError

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and WSL's.


def own_memory() -> tuple[int, str]:
    """The bytes that this process holds, and the name of the measure.

    PSS splits each shared page among its users, so it adds up over ranks. RSS would count it in each.
    """
    if sys.platform == "linux":
        return psutil.Process().memory_full_info().pss, "PSS"
    return psutil.Process().memory_info().rss, "RSS"


def has_gpu_driver() -> bool:
    return any(map(os.path.exists, _GPU_DRIVERS))


def count_gpus() -> int:
    """The GPUs that torch can use. Another process asks, since this one may yet fork a launcher."""
    if not has_gpu_driver():
        return 0
    question = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    answer = subprocess.run(question, capture_output=True)
    if answer.returncode:
        raise ShardwiseError("Torch failed as it counted the GPUs. To see why, run: shardwise doctor")
    return int(answer.stdout.split()[-1])
