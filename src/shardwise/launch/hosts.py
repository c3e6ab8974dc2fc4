"""The hosts of a job, from torchrun's flags or from an MPI hostfile."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import psutil

from shardwise._utils.files import quoted, read_user_file
from shardwise.comm.addresses import LOOPBACK, is_loopback, local_addresses, means_loopback, route_to
from shardwise.errors import UsageError
from shardwise.launch.job import loopback_environment

# --- Open MPI's hostfile: a host a line, with options such as `slots=4` ---

_LARGEST = 16 << 20  # A scheduler may write a line for each core.
# A name or an IPv6 address, perhaps after a user, then options. MPICH's "node:4" is neither.
_LINE = re.compile(r"\^?([\w.-]+@)?([\w.+-]+|[0-9a-f]*(:[0-9a-f]*){2,})( [\w-]+=\S+)*", re.ASCII)


@dataclass(frozen=True)
class Hostfile:
    """The file's entries, without the byte-order marks and line endings that mpirun trips over."""

    lines: tuple[str, ...]
    slots: int | None  # In all, if every line states its own.

    @classmethod
    def read(cls, path: Path) -> Self:
        text = read_user_file(path, "hostfile", _LARGEST)
        lines, slots = [], []
        for number, raw in enumerate(text.splitlines(), start=1):
            line = re.sub(" ?= ?", "=", " ".join(raw.partition("#")[0].split()))
            if not line:
                continue
            count = re.search(r" (?:slots|count|cpu)=(\S+)", line)
            if not _LINE.fullmatch(line) or (count and not re.fullmatch("[0-9]{1,9}", count[1])):
                raise UsageError(
                    f"Cannot read line {number} of the hostfile {path}: {quoted(raw.strip())}. "
                    "Write one host a line, such as 'node1 slots=8'."
                )
            lines.append(line)
            slots.append(int(count[1]) if count else None)
        if not lines:
            raise UsageError(f"The hostfile {path} names no host. Write one a line, such as 'node1 slots=8'.")
        return cls(tuple(lines), None if None in slots else sum(filter(None, slots)))

    def write(self, path: Path) -> Path:
        path.write_text("".join(f"{line}\n" for line in self.lines))
        return path


# --- The hosts and their rendezvous, from torchrun's flags ---

_DEFAULT_PORTS = {"static": 29500, "c10d": 29400}  # As torchrun's.


@dataclass(frozen=True)
class Hosts:
    min_nodes: int = 1
    max_nodes: int = 1
    backend: str = "static"
    address: str = LOOPBACK
    port: int = 0  # Any that is free.
    node_rank: int = 0
    run_id: str | None = None
    options: dict[str, str] = field(default_factory=dict)
    local_address: str | None = None

    @classmethod
    def from_flags(
        cls,
        nnodes: str = "1",
        node_rank: int | None = None,
        master_addr: str | None = None,
        master_port: int | None = None,
        rdzv_backend: str | None = None,
        rdzv_endpoint: str | None = None,
        rdzv_id: str | None = None,
        rdzv_conf: str | None = None,
        local_addr: str | None = None,
        standalone: bool = False,
    ) -> Self:
        (least, count), options = _parse_count(nnodes), _parse_options(rdzv_conf or "")
        rdzv_backend = rdzv_backend or ("c10d" if least < count else "static")
        if rdzv_backend == "static" and least < count:
            raise UsageError(
                f"With --nnodes {nnodes} the hosts cannot keep fixed numbers. Use --rdzv-backend c10d."
            )
        if rdzv_backend == "static" and node_rank is not None and node_rank >= count:
            raise UsageError(
                f"--node-rank {node_rank} needs at least {node_rank + 1} hosts, but --nnodes is {count}. "
                "Number the hosts from 0, and give each the same --nnodes."
            )
        if count == 1:
            # With nobody to meet, a cluster script's addresses would only open a port to the network.
            return cls(port=master_port or 0, run_id=rdzv_id)
        if rdzv_backend not in _DEFAULT_PORTS:
            raise UsageError(f"Unknown --rdzv-backend {rdzv_backend!r}. Use static or c10d.")
        if standalone:
            raise UsageError(f"--standalone means one host, but --nnodes is {nnodes}. Leave one of them out.")

        address, port = _parse_endpoint(rdzv_endpoint) if rdzv_endpoint else (master_addr, None)
        if not address and least < count:
            raise UsageError("The hosts need a place to meet. Give all the same --rdzv-endpoint HOST:PORT.")
        if not address:
            raise UsageError(
                f"{count} hosts need a place to meet. Give each --master-addr HOST and its own --node-rank, "
                "or give all --rdzv-backend c10d --rdzv-endpoint HOST:PORT."
            )
        if rdzv_backend == "static" and node_rank is None and not local_addresses(address):
            raise UsageError(
                f"This host is not {address}, so it needs a --node-rank from 1 to {count - 1}. "
                "With --rdzv-backend c10d the hosts are numbered for you."
            )
        port = port or master_port or _DEFAULT_PORTS[rdzv_backend]
        return cls(least, count, rdzv_backend, address, port, node_rank or 0, rdzv_id, options, local_addr)

    @property
    def is_elastic(self) -> bool:
        return self.min_nodes < self.max_nodes

    @property
    def wanted(self) -> str:
        return f"{self.min_nodes} to {self.max_nodes}" if self.is_elastic else str(self.max_nodes)

    @property
    def endpoint(self) -> str:
        return f"[{self.address}]:{self.port}" if ":" in self.address else f"{self.address}:{self.port}"

    def own_address(self) -> str | None:
        """The address at which the other hosts can reach this one, if that can be told."""
        return self.local_address or _outward_address(self.address)

    def environment(self) -> dict[str, str]:
        """Points Gloo at the right interface. It would go by the host's name, which often means loopback."""
        if means_loopback(self.local_address or self.address):
            return loopback_environment()
        address = _outward_address(self.local_address or self.address)
        if "GLOO_SOCKET_IFNAME" not in os.environ:
            for interface, entries in psutil.net_if_addrs().items():
                if any(entry.address == address for entry in entries):
                    return {"GLOO_SOCKET_IFNAME": interface}
        return {}


def _outward_address(towards: str) -> str | None:
    """None if the way is by loopback, or there is none."""
    try:
        own = route_to(towards)
    except OSError:
        return None
    return None if is_loopback(own) else own


def _parse_count(text: str) -> tuple[int, int]:
    """The least and the most."""
    parts = text.split(":", 1)
    if not all(part.isdecimal() for part in parts) or not 0 < int(parts[0]) <= int(parts[-1]):
        raise UsageError(
            f"Cannot read --nnodes {text!r}. Give the number of hosts, such as --nnodes 2, "
            "or the least and the most, such as --nnodes 2:4."
        )
    return int(parts[0]), int(parts[-1])


def _parse_endpoint(text: str) -> tuple[str | None, int | None]:
    try:
        parts = urlsplit(f"//{text.strip()}")
        if not parts.path:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise UsageError(f"Cannot read --rdzv-endpoint {text!r}. Write HOST or HOST:PORT, such as node1:29400.")


def _parse_options(text: str) -> dict[str, str]:
    options = {}
    for pair in filter(str.strip, text.split(",")):
        key, _, value = map(str.strip, pair.partition("="))
        if not key or not value:
            raise UsageError(f"Cannot read {pair!r} in --rdzv-conf. Write KEY=VALUE, such as timeout=900.")
        options[key] = value
    return options
