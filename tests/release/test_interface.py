"""The public interface must keep working, so every change to it shows in interface.txt.

To accept a change, run: python -m tests.release.test_interface
"""

import ast
import functools
import inspect
import textwrap
from pathlib import Path
from types import ModuleType

import click

import shardwise as sw
from shardwise.cli import main
from shardwise.comm.torch_backends import register
from shardwise.data.batches import Batches
from shardwise.data.reader import Reader
from shardwise.plan import ParamLayout, Prediction, Solver
from shardwise.run.summary import Figures, Memory

RECORD = Path(__file__).with_name("interface.txt")
RETURNED = {
    "Run.batches()": Batches,
    "Plan.parameters[name]": ParamLayout,
    "Plan.predicted": Prediction,
    "Plan.solver": Solver,
    "Summary.memory": Memory,
    "Summary.ranks[rank]": Figures,
}
NOT_MADE_BY_USERS = {
    *(sw.Communicator, sw.Plan, sw.Run, sw.Summary, sw.planner.Report, sw.rules.Call, sw.rules.Share),
    *RETURNED.values(),
}
# Members without an underscore that only the package's other modules use, and that may change.
INTERNAL = {
    Batches: {"whole_epoch"},
    Reader: {"decodes_in_parallel", "fast_path"},
    sw.Communicator: {"has_shared", "activity"},
    sw.Summary: {"of"},
    sw.data.ImageTransform: {"crop", "normalise"},
    sw.rules.Call: {"at", "bind", "name", "of", "of_node", "replacing", "result_positions", "run", "tensors"},
    sw.sync.Policy: {"has_local_sgd_phase"},
}
PROTOCOLS = {"__call__", "__enter__", "__getitem__", "__iter__", "__len__"}


def test_the_interface_is_as_recorded():
    assert interface().splitlines() == RECORD.read_text(encoding="utf-8").splitlines(), __doc__


def interface():
    returned = (line for name, kind in RETURNED.items() for line in described(f"sw.{name}", kind))
    backends = described("shardwise.comm.torch_backends.register", register)
    frameworks = *described("sw.hf", sw.hf), *of_lightning()
    lines = *described("sw", sw), *frameworks, *returned, *backends, *flags("shardwise", main)
    return "".join(f"{line}\n" for line in lines)


def of_lightning():
    """The strategy's other members are Lightning's hooks."""
    for each in sw.lightning.__all__:
        yield f"sw.lightning.{each}{signature(getattr(sw.lightning, each))}"


def described(name, value):
    if isinstance(value, ModuleType):
        for each in sorted(value.__all__):
            yield from described(f"{name}.{each}", getattr(value, each))
    elif not isinstance(value, type):
        yield name + signature(value)
    elif issubclass(value, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        yield name + ("" if value in NOT_MADE_BY_USERS else signature(value))
        yield from (f"    .{line}" for line in members(value))


def members(kind):
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("shardwise."):
            found |= dict.fromkeys([*inspect.get_annotations(base), *assigned_in(base)]) | vars(base)
    internal = set().union(*(INTERNAL.get(base, ()) for base in kind.__mro__))
    assert internal <= found.keys()
    for name, member in sorted(found.items()):
        if name in PROTOCOLS or not (name.startswith("_") or name in internal):
            is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
            yield name + (signature(getattr(kind, name)) if is_method else "")


def assigned_in(kind):
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
        match node:
            case ast.Attribute(value=ast.Name("self"), ctx=ast.Store()):
                yield node.attr


def signature(function):
    """Names, kinds and defaults. Annotations may be reworded freely."""

    def bare(parameter):
        default = parameter.default
        is_function = inspect.isfunction(default) or isinstance(default, functools.partial)
        return parameter.replace(annotation=parameter.empty, default=... if is_function else default)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([bare(each) for each in parameters if each.name != "self"]))


def flags(name, command):
    yield name
    for each in command.params:
        facts = each.to_info_dict()
        words = [*each.opts, *each.secondary_opts] if isinstance(each, click.Option) else [each.name.upper()]
        if choices := facts["type"].get("choices"):
            words.append(f"{{{','.join(choices)}}}")
        if each.multiple or each.nargs == -1:
            words.append("...")
        if type(facts["default"]) in (int, float, str):
            words.append(f"= {facts['default']}")
        yield f"    {' '.join(words)}"
    for each, inner in sorted(getattr(command, "commands", {}).items()):
        yield from flags(f"{name} {each}", inner)


if __name__ == "__main__":
    RECORD.write_text(interface(), encoding="utf-8")
