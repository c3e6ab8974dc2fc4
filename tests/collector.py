"""Keeps the cycle collector quick in processes that run one test after another."""

import gc
import os
import sys
from pathlib import Path

_modules = 0


def speed_up_new_processes():
    paths = [str(Path(__file__).parent / "site"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def freeze_imports():
    """Only between tests. Within one, it would keep that test's objects from being freed."""
    global _modules
    gc.callbacks[:] = [each for each in gc.callbacks if each.__module__ != "sitecustomize"]
    if len(sys.modules) > _modules:
        _modules = len(sys.modules)
        gc.collect()
        gc.freeze()
