"""What the doctor's other processes run: python -m shardwise.tools.doctor.probe torch|collective."""

import json
import sys

import torch

import shardwise as sw
from shardwise.comm import BACKENDS
from shardwise.comm.connect import check_available
from shardwise.launch.mpirun import find_mpirun


def describe_torch() -> None:
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    facts = {
        "version": torch.__version__,
        "gpu_build": torch.backends.cuda.is_built(),
        "gpus": [(gpu.name, gpu.total_memory) for gpu in gpus],
        "obstacles": {backend: _obstacle(backend) for backend in BACKENDS},
    }
    print(json.dumps(facts))


def try_collective() -> None:
    with sw.connect() as comm:
        ranks = comm.world_size
        tensor = torch.arange(4, device=comm.device) * (comm.rank + 1)
        comm.all_reduce(tensor)
        expected = [index * ranks * (ranks + 1) // 2 for index in range(4)]
        if tensor.tolist() != expected:
            raise sw.ShardwiseError(f"all_reduce gave {tensor.tolist()} where {expected} is right.")


def _obstacle(backend: str) -> str | None:
    """Why `backend` is not even worth trying, with its install line."""
    try:
        check_available(backend)
        if backend == "mpi":
            find_mpirun()
    except sw.BackendUnavailable as error:
        return str(error)
    return None


if __name__ == "__main__":
    {"torch": describe_torch, "collective": try_collective}[sys.argv[1]]()
