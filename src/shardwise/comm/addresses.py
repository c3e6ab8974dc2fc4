"""Which host this is, and at which address the others reach it."""

import hashlib
import ipaddress
import os
import socket

import psutil

from shardwise.errors import UsageError

LOOPBACK = "127.0.0.1"


def host_identity() -> str:
    """Equal for processes that can share memory and a loopback interface. Containers count as hosts."""
    parts = [socket.gethostname()]
    if os.path.exists("/proc/self/ns/pid"):
        with open("/proc/sys/kernel/random/boot_id") as boot:
            parts += [boot.read(), os.readlink("/proc/self/ns/pid"), os.readlink("/proc/self/ns/net")]
    return hashlib.blake2b("".join(parts).encode(), digest_size=8).hexdigest()


def address_towards(host: str) -> str:
    """This host's address on the route to `host`, or on the interface that GLOO_SOCKET_IFNAME names."""
    if name := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        for entry in psutil.net_if_addrs().get(name, ()):
            if entry.family == socket.AF_INET:
                return entry.address
        raise UsageError(
            f"GLOO_SOCKET_IFNAME names {name!r}, but no such interface has an IPv4 address here."
        )
    try:
        return route_to(host)
    except OSError as error:
        raise UsageError(
            f"There is no route to {host!r} ({error}). Set GLOO_SOCKET_IFNAME to the cluster's interface."
        ) from None


def route_to(host: str) -> str:
    """This host's address on the way to `host`, by IPv4 if it has both. Raises OSError if there is no way."""
    family, _, _, _, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # Picks a route, and sends nothing.
        return str(probe.getsockname()[0])


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def means_loopback(host: str) -> bool:
    """Whether `host` is loopback on every machine, unlike a name that only this one resolves to it."""
    try:
        return is_loopback(host)
    except ValueError:
        name = host.lower().rstrip(".")
        return name in ("localhost.localdomain", "ip6-localhost") or name.rpartition(".")[2] == "localhost"


def local_addresses(host: str) -> list[str]:
    """The addresses of `host` at which this machine could listen."""
    try:
        entries = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    found = []
    for family, *_, place in entries:
        try:
            with socket.socket(family) as probe:
                probe.bind(place)
        except OSError:
            continue
        found.append(socket.getnameinfo(place, socket.NI_NUMERICHOST)[0])  # With its %interface, if any.
    return list(dict.fromkeys(found))
