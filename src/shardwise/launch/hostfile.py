"""Open MPI's hostfile: a host a line, with options such as `slots=4`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from shardwise._text import NotText, TooLarge, quoted, read_text
from shardwise.errors import UsageError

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
        try:
            text = read_text(path, _LARGEST)
        except OSError as error:
            raise UsageError(f"Cannot read the hostfile {path}: {error.strerror}. Check the path.") from None
        except TooLarge as cause:
            raise UsageError(f"The hostfile {path} is {cause}. Check the path.") from None
        except NotText as cause:
            raise UsageError(f"The hostfile {path} is {cause}. Save it as UTF-8.") from None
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
