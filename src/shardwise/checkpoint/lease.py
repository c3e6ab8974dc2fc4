"""A lock for a store, which has none.

Each contender stores an object of its own and then lists the others. Two may both give way, but cannot both
go on. The holder stores its object again and again, so that one which a crash left can be told by its age.
"""

import contextlib
import secrets
import threading
import time

from shardwise._utils import stores
from shardwise._utils.stores import StorePath

RENEWAL_SECONDS, EXPIRY_SECONDS = 10, 120


class Lease:
    """Is used as a `filelock.FileLock` is."""

    def __init__(self, path: StorePath) -> None:
        self._prefix = f"{path.name}-"
        self._own = path.with_name(self._prefix + secrets.token_hex(8))
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="shardwise-lease", daemon=True)
        self.is_locked = False

    def acquire(self, timeout: float) -> None:
        """Tries once. If another holds it, raises `Timeout` after up to `timeout` seconds."""
        from filelock import Timeout

        next(self._own.parent.iterdir(), None)  # Raises if that is a file, before anything is put below it.
        try:
            stores.write_new(self._own, b"")
            self.is_locked = not self._has_rival()
        finally:
            if not self.is_locked:
                self._remove()
        if not self.is_locked:
            time.sleep(timeout * secrets.randbelow(1000) / 1000)
            raise Timeout(str(self._own))
        self._renewer.start()

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        self._remove()
        self.is_locked = False

    def _has_rival(self) -> bool:
        for path in self._own.parent.iterdir():
            if path.name.startswith(self._prefix) and path != self._own:
                now = stores.modified(self._own)
                with contextlib.suppress(FileNotFoundError):
                    if now - stores.modified(path) <= EXPIRY_SECONDS:
                        return True
                    path.unlink()
        return False

    def _renew(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            with contextlib.suppress(OSError):
                stores.write_new(self._own, b"")

    def _remove(self) -> None:
        with contextlib.suppress(OSError):  # It will expire.
            self._own.unlink()
