"""Runs blocking calls side by side, even while Python exits and executors refuse work."""

import threading
from collections.abc import Callable, Iterable


def at_once(tasks: Iterable[Callable[[], object]]) -> None:
    threads = []
    for task in tasks:
        thread = threading.Thread(target=task, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts no thread while it exits.
            task()
        else:
            threads.append(thread)
    for thread in threads:
        thread.join()
