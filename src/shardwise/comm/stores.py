"""TCP stores whose server listens only where its clients will look for it.

Torch's own server listens on every interface, whichever host it is given. So the socket is made here.
"""

import datetime
import ipaddress
import socket
import sys
from typing import Any

import torch.distributed as dist

from shardwise.comm.addresses import is_loopback, local_addresses, means_loopback


def serve_store(host: str, port: int, seconds: float) -> dist.TCPStore:
    """Starts the store that clients find at `host`. Port 0 is any free one. Raises OSError if it is taken."""
    listener = _listen(host, port)
    port = listener.getsockname()[1]
    # Multi-tenant: if the script starts torch.distributed on this port, torch shares the server.
    return _store(host, port, seconds, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


def join_store(host: str, port: int, seconds: float) -> dist.TCPStore:
    return _store(host, port, seconds)


def _store(host: str, port: int, seconds: float, **options: Any) -> dist.TCPStore:
    timeout, has_libuv = datetime.timedelta(seconds=seconds), sys.platform != "win32"
    return dist.TCPStore(host, port, timeout=timeout, wait_for_workers=False, use_libuv=has_libuv, **options)


def _listen(host: str, port: int) -> socket.socket:
    address = _address_for(host)
    both_families = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both_families or ":" in address else socket.AF_INET
    place = socket.getaddrinfo(address, port, family)[0][4] if address else ("", port)
    return socket.create_server(place, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both_families)


def _address_for(host: str) -> str:
    """The address of this host at which connections to `host` arrive, or "" if that cannot be told.

    Debian resolves a host's own name to 127.0.1.1, which says nothing of how other hosts resolve it. Nor
    does a name with several addresses here, or an address that a router forwards to this host.
    """
    found = local_addresses(host)
    if not means_loopback(host):
        found = [each for each in found if not is_loopback(each)]
    found = [each for each in found if ipaddress.ip_address(each).version == 4] or found
    return found[0] if len(found) == 1 or (found and means_loopback(host)) else ""
