"""torch.distributed's table of backends. Loaded while torch itself is being imported, so it stays small."""

from collections.abc import Callable, Sequence
from typing import Any


class _Plugins(dict[str, Any]):
    """torch gives a group such as "cpu:gloo" no default backend if the table lists any plug-in at all.
    Programs that do not use ours must not notice them, so they are found by name but not listed."""

    unlisted: frozenset[str] = frozenset()

    def keys(self) -> Any:
        return [name for name in self if name not in self.unlisted]


def add_backend(name: str, create: Callable[..., Any]) -> None:
    from torch.distributed import Backend

    if not isinstance(Backend._plugins, _Plugins):
        Backend._plugins = _Plugins(Backend._plugins)
    Backend._plugins.unlisted |= {name.upper()}
    Backend.register_backend(name, create, extended_api=True, devices=["cpu", "cuda"])


def stand_in_for_mpi(create: Callable[[Sequence[int]], Any]) -> None:
    """Handles `init_process_group("mpi")`, which bypasses the table, unless torch was built with MPI."""
    from torch.distributed import distributed_c10d as c10d

    if not c10d.is_mpi_available():
        vars(c10d).update(is_mpi_available=lambda: True, ProcessGroupMPI=type("MPI", (), {"create": create}))
