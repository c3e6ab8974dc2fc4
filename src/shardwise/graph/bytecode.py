"""What a function's code, and that of the functions inside it, may read."""

import dis
import functools
import re
from collections.abc import Iterator
from types import CodeType

_REFLECTING = {"vars", "__dict__", "asdict", "astuple", "attrgetter"}
# The arguments of `getattr(some.thing, "name", default)`. In any other form, the name counts as worked out.
_OBJECT = r"(LOAD|BUILD)_\w+ (LOAD_ATTR |LOAD_(CONST|SMALL_INT) BINARY_(SUBSCR|OP) )*"
_LITERAL = re.compile(rf"{_OBJECT}LOAD_CONST ({_OBJECT})?(PRE)?CALL")


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> frozenset[str]:
    """Strings count too, for `getattr`."""
    found = (each for part in _parts(code) for each in (*part.co_names, *part.co_consts))
    return frozenset(each for each in found if isinstance(each, str))


@functools.lru_cache(maxsize=2048)
def operands_of(code: CodeType, opname: str) -> dict[str, None]:
    """Each once, in order."""
    instructions = (each for part in _parts(code) for each in dis.get_instructions(part))
    return dict.fromkeys(each.argval for each in instructions if each.opname == opname)


@functools.lru_cache(maxsize=1024)
def reflects(code: CodeType) -> bool:
    """Whether it may read an attribute that it does not spell out."""
    for part in _parts(code):
        if _REFLECTING.intersection(part.co_names):
            return True
        instructions = [each for each in dis.get_instructions(part) if each.opname != "EXTENDED_ARG"]
        for at, each in enumerate(instructions):
            if (each.opname, each.argval) == ("LOAD_GLOBAL", "getattr") and not _LITERAL.match(
                " ".join(later.opname for later in instructions[at + 1 :])
            ):
                return True
    return False


def _parts(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _parts(inner)
