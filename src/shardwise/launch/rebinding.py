"""Moves the control ports of a one-host `mpirun` to loopback as it starts.

Open MPI 5.0's runtime, PRRTE 3, binds them to the wildcard address, and refuses to start without them or with
`prte_if_include=lo`. A network namespace would also cut the ranks off from the network. But Linux lends a
process its children's sockets (`pidfd_getfd`), and a socket that has stopped listening can be bound again.
"""

import ctypes
import errno
import itertools
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from shardwise.comm.addresses import LOOPBACK, is_loopback

_PIDFD_GETFD = 438  # The number of the system call. glibc has had a wrapper only since 2.36.
_TICK = 0.002
_STOPPING = 5  # Seconds for all threads of a process to stop.


def keep_on_loopback(pid: int) -> None:
    """Watches the mpirun with this id until it has started a rank. By then it has opened all its ports."""
    try:
        mpirun, started = psutil.Process(pid), False
        while not started and mpirun.status() != psutil.STATUS_ZOMBIE:
            # A cluster's `mpirun` may be a script that starts the real one. Parents come before children.
            family = [mpirun, *mpirun.children(recursive=True)]
            runtime = list(itertools.takewhile(lambda process: not _is_rank(process), family))
            started = len(runtime) < len(family)
            for process in runtime:
                with suppress(psutil.NoSuchProcess, ProcessLookupError):
                    _confine(process)
            time.sleep(_TICK)
    except psutil.NoSuchProcess:
        pass
    except (OSError, psutil.Error) as error:
        print(
            f"mpirun listens on all interfaces, and its port cannot be moved to loopback ({error}). "
            "That takes Linux 5.6 and the right to trace a child (in Docker, --cap-add SYS_PTRACE). "
            "On one host, the default backend needs no mpirun.",
            file=sys.stderr,
        )


def _is_rank(process: psutil.Process) -> bool:
    """A rank's own sockets are its script's business."""
    with suppress(psutil.Error):
        own = process.environ().get("PMIX_NAMESPACE")
        return own is not None and own != os.environ.get("PMIX_NAMESPACE")
    return False


def _confine(process: psutil.Process) -> None:
    try:
        sockets = process.net_connections("tcp")
    except psutil.AccessDenied:  # It is exiting.
        return
    ports = {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN and _is_exposed(each)}
    if not ports:
        return
    with _stopped(process):  # It would take a socket that is not listening for a broken one.
        for each in process.net_connections("tcp"):
            if _is_exposed(each) and each.laddr.port in ports:
                with _borrow(process.pid, each.fd) as borrowed:
                    # This also ends any connection that was made from outside in the meantime.
                    borrowed.shutdown(socket.SHUT_RDWR)
                    if each.status == psutil.CONN_LISTEN:
                        _listen_on_loopback(borrowed, each.laddr.port)


def _listen_on_loopback(listener: socket.socket, port: int) -> None:
    for address in [LOOPBACK] if listener.family == socket.AF_INET else ["::1", f"::ffff:{LOOPBACK}"]:
        with suppress(OSError):
            listener.bind((address, port))
            break
    else:  # A port that the user has chosen stays bound. It can still ignore all other interfaces.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    listener.listen(socket.SOMAXCONN)


def _is_exposed(connection: Any) -> bool:
    return bool(connection.laddr) and not is_loopback(connection.laddr.ip.removeprefix("::ffff:"))


@contextmanager
def _stopped(process: psutil.Process) -> Iterator[None]:
    process.suspend()
    try:
        deadline = time.monotonic() + _STOPPING
        while sys.platform == "linux" and time.monotonic() < deadline and _has_running_threads(process):
            time.sleep(_TICK / 4)
        yield
    finally:
        process.resume()


def _has_running_threads(process: psutil.Process) -> bool:
    try:
        states = {psutil.Process(thread.id).status() for thread in process.threads()}
    except psutil.NoSuchProcess:
        return process.is_running()
    return not states <= {psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE}


def _borrow(pid: int, descriptor: int) -> socket.socket:
    """The socket that another process has open as `descriptor`."""
    if not hasattr(os, "pidfd_open"):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    handle = os.pidfd_open(pid)
    try:
        arguments = map(ctypes.c_long, (_PIDFD_GETFD, handle, descriptor, 0))
        if (own := ctypes.CDLL(None, use_errno=True).syscall(*arguments)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(handle)
    return socket.socket(fileno=own)
