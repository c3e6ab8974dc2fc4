"""What each rank of a check runs: the user's script, unchanged, and watched."""

import os
import sys
from pathlib import Path


def main(folder: Path, role: str, steps: int, words: list[str]) -> None:
    if sys.path[0] == str(Path(__file__).resolve().parent):
        del sys.path[0]  # Or the files here would stand in for the script's own modules.
    os.dup2(2, 1)  # Standard output is the report's.

    from shardwise.launch.job import Script
    from shardwise.tools.check import compare, guard, outputs, rng
    from shardwise.tools.check.watcher import Watcher

    side = compare.choose_side(folder, role, steps)
    rng.seed_everything()
    rng.turn_off_dropout(side.notes)
    outputs.redirect(side.outputs)
    guard.protect(side.folder, (folder / "began").stat().st_mtime_ns)
    Watcher(side).install()

    script = Script.decode(words)
    script.enter()
    module, code = script.load()
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module
    exec(code, vars(module))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4:])
