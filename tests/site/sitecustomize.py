"""Python imports this in each process that a test starts, since `conftest.py` puts it on the path.

Importing torch and transformers makes a million objects that last. The cycle collector would go through them
again and again, and at the exit, which is a third of a short job's time. So they are taken out of its sight.
"""

import gc
import sys


def freeze_imports(phase, info):
    if phase == "stop" and info["generation"] > 0:
        frame = sys._getframe()
        while frame and frame.f_code.co_name != "_find_and_load":
            frame = frame.f_back
        if frame:
            gc.freeze()


gc.callbacks.append(freeze_imports)
