"""Exports weights as ordinary safetensors, named and split as Hugging Face's libraries expect.

1. A `Listing` says what the export consists of. It is made from the model, and every checkpoint holds one.
2. The tensors come whole, one at a time: read from a checkpoint, or gathered from the ranks of a run.
3. They are converted as `save_pretrained` would, and written to files that `export_folder` puts in place.
"""

import functools
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwise._utils import stores
from shardwise._utils.stores import AnyPath
from shardwise.checkpoint import export_folder
from shardwise.checkpoint.errors import COMM_ERRORS, EXPORT, raise_on_all_ranks
from shardwise.checkpoint.export_folder import Contents
from shardwise.checkpoint.frozen import checksum_of, frozen_in
from shardwise.checkpoint.planner import SavePlanner, local_boxes
from shardwise.checkpoint.rank_tree import decide_on_rank_0
from shardwise.checkpoint.safetensors import CODES, StoredTensor, read_header, widest_first
from shardwise.checkpoint.tensors import LocalShards, TensorMeta, has_same_bits, window
from shardwise.checkpoint.values import below
from shardwise.comm.communicator import Communicator
from shardwise.errors import CheckpointError, ShardwiseWarning, UsageError

if TYPE_CHECKING:
    from shardwise.checkpoint.load import Checkpoint

# --- The listing ---

ConversionSteps = Mapping[str, list[Any]]
"""By the name of its result, each `[operation, arguments, keywords]`. A tensor is `{"$tensor": name}`."""

_REQUIRED = ("keys", "left_out", "configs")


@dataclass
class Listing:
    """What a model's export consists of. A checkpoint holds it, so that it exports without the model."""

    keys: dict[str, str] = field(default_factory=dict)
    """For each key in the model's files, a tensor's name. Tied keys share one, and each gets a copy."""
    left_out: list[str] = field(default_factory=list)
    """The keys of its `state_dict()` whose values are not tensors."""
    configs: dict[str, str] = field(default_factory=dict)
    """The text of the files that `from_pretrained` needs."""
    stem: str = export_folder.MODEL
    conversions: ConversionSteps | None = None
    """If the keys are those of transformers' `save_pretrained`, the steps that make some of their tensors."""
    adapter: dict[str, str] = field(default_factory=dict)
    """As `keys`, for a PEFT adapter. `keys` and `configs` are then its base's."""
    adapter_config: dict[str, Any] = field(default_factory=dict)
    """With an obstacle, only the name of the base."""
    pretrained: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each tensor that an adapter needs of its base, the file and key from which `from_pretrained` would
    take it. If they are all equal, the base need not be written."""
    is_quantised: bool = False
    """Whether the model has quantised weights. They are not in `keys`, so only an adapter can be written."""
    unquantised: dict[str, str] = field(default_factory=dict)
    """As `adapter`, for the rest of a quantised base. It goes with the adapter unless it is `pretrained`."""
    obstacle: str = ""
    """What keeps a PEFT model from being exported as an adapter."""
    faults: list[str] = field(default_factory=list)
    """What will be wrong with the export, and why."""
    sources: list[str] = field(default_factory=list)
    """The files and folders whose weights the run started from."""

    def as_json(self) -> dict[str, Any]:
        defaults = vars(Listing())
        return {key: value for key, value in vars(self).items() if key in _REQUIRED or value != defaults[key]}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """No file's name is taken from `saved`, which may come from anywhere."""
        listing = cls(**{each.name: saved[each.name] for each in fields(cls) if each.name in saved})
        listing.configs = {
            name: listing.configs[name] for name in export_folder.CONFIGS if name in listing.configs
        }
        if listing.stem not in export_folder.STEMS:
            raise ValueError(f"{listing.stem!r:.40} is no name for weights")
        return listing


# --- Exporting ---

LARGEST_FILE = 5 << 30

_File = Mapping[str, str]
"""Each key's tensor, in the order of writing."""


def export_checkpoint(
    source: AnyPath,
    target: AnyPath,
    largest_file: int = LARGEST_FILE,
    *,
    overwrite: bool = False,
    dtype: torch.dtype | None = None,
) -> AnyPath:
    """Exports the newest checkpoint in `source`, one tensor in memory at a time. Returns which that was."""
    from shardwise.checkpoint.load import open_newest  # A slow import.

    if (checkpoint := open_newest(source)) is None:
        raise CheckpointError(f"There is no checkpoint in {source}. Give the path that run.save was given.")
    try:
        weights = _SavedWeights(checkpoint)
        export = _Export(checkpoint.values["model"], weights.metas, weights.read, largest_file, dtype)
    except (UsageError, CheckpointError):
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"The manifest of {checkpoint.path} is malformed ({error!r}).") from None
    export.write(target, overwrite, lambda: None)
    return checkpoint.path


class _SavedWeights:
    """A checkpoint's tensors. The frozen ones that it leaves out come from the pretrained files."""

    def __init__(self, checkpoint: "Checkpoint") -> None:
        """Raises unless all that the export needs are to be had."""
        self._checkpoint, values = checkpoint, checkpoint.values["model"]
        self._frozen = {f"model/{name}": each for name, each in frozen_in(values).items()}
        self.metas = {**checkpoint.metas, **{name: each.meta for name, each in self._frozen.items()}}
        listing = Listing.from_json(values["export"])
        self._pretrained = listing.pretrained
        for exported in (*listing.keys.values(), *listing.adapter.values()):
            for name in sorted(_ancestors(listing.conversions or {}, exported) & self._frozen.keys()):
                self.read(name)

    def read(self, name: str) -> Tensor:
        if name not in self._frozen:
            return self._checkpoint.read(name)
        meta, checksum = self._frozen[name]
        reason = "no pretrained file is known to hold it"
        if name in self._pretrained:
            path, key = Path(self._pretrained[name][0]), self._pretrained[name][1]
            reason = f"{path} is gone, or has other values for it"
            stored = read_header(path).tensors.get(key) if path.is_file() else None
            if stored and stored.meta.shape == meta.shape:
                values = stored.read()
                for loaded_as in _types_on_loading(meta.dtype):
                    if (
                        checksum_of(LocalShards.whole(tensor := values.to(loaded_as).to(meta.dtype)))
                        == checksum
                    ):
                        return tensor
        raise CheckpointError(
            f"{self._checkpoint.path} leaves out the frozen {name.removeprefix('model/')}, and {reason}. "
            "Build the model, and call run.load and then run.export."
        )


def export_shards(
    comm: Communicator,
    target: AnyPath,
    values: Mapping[str, Any],
    tensors: Mapping[str, LocalShards],
    *,
    overwrite: bool,
    dtype: torch.dtype | None,
) -> None:
    """Rank 0 gathers one tensor at a time, and writes it. Its `values` are a manifest's for the model."""
    gatherer = _Gatherer(comm, tensors)
    with raise_on_all_ranks(comm, EXPORT):
        if comm.rank != 0:
            gatherer.send_requested()
            return
        try:
            export = _Export(values, gatherer.metas, gatherer.gather, LARGEST_FILE, dtype)
            export.write(target, overwrite, gatherer.keep_alive)
        except COMM_ERRORS:
            raise
        except Exception:
            gatherer.finish()
            raise
        gatherer.finish()


class _Export:
    """Building it checks the listing against the tensors, and touches no file."""

    def __init__(
        self,
        values: Mapping[str, Any],
        metas: Mapping[str, TensorMeta],
        fetch: Callable[[str], Tensor],
        largest: int,
        dtype: torch.dtype | None,
    ) -> None:
        """`dtype` is for the model's floating-point parameters and buffers."""
        self._listing = listing = Listing.from_json(values["export"])
        if listing.is_quantised and not listing.adapter:
            raise UsageError(
                "A model with quantised weights is exported only as a PEFT adapter, and "
                f"{listing.obstacle or 'it has none'}. Call model.save_pretrained inside run.gathered(), or "
                "take run.full_state_dict()."
            )
        if dtype:
            metas = {name: _cast(name, meta, dtype) for name, meta in metas.items()}
            listing.configs = {name: _with_dtype(text, dtype) for name, text in listing.configs.items()}
        self._fetch, self._steps = lambda name: fetch(name).to(metas[name].dtype), listing.conversions or {}
        converted = [name for name in listing.keys.values() if name in self._steps]
        results = _replay_conversions(self._steps, converted, lambda name: metas[name].empty("meta"))
        self._metas = {**metas, **dict(zip(converted, map(TensorMeta.of, results), strict=True))}
        self._subfolder = Path(export_folder.BASE if listing.adapter else "")
        """Where the model's own files go."""
        self._model = {} if listing.is_quantised else self._split(largest)
        self._with_unquantised = self._file(listing.adapter | listing.unquantised)
        self._model_texts = {self._subfolder / name: str(text) for name, text in listing.configs.items()}
        if len(self._model) > 1:
            self._model_texts[self._subfolder / f"{listing.stem}.safetensors.index.json"] = self._index()

        encoded = values["extra"] | values.get("computed", {})
        self._values = {key: encoded[key] for key in listing.left_out if key in encoded}
        self._lacking = [key for key in listing.left_out if key not in encoded]
        prefixes = tuple(f"{below('extra', key)}/" for key in self._values)
        inside = {name: name for name in metas if f"{name}/".startswith(prefixes)}
        others = {export_folder.ADAPTER: listing.adapter, export_folder.TENSORS_IN_VALUES: inside}
        self._others = {Path(name): self._file(keys) for name, keys in others.items() if keys}
        """The files that are never split: PEFT reads an adapter from one."""

        base = listing.adapter_config.get("base_model_name_or_path")
        self._base = [Path(base)] if base else []
        self._pretrained = {name: (Path(path), str(key)) for name, (path, key) in listing.pretrained.items()}
        if unknown := self._pretrained.keys() - set(listing.keys.values()):
            raise LookupError(min(unknown))
        self._sources = [*map(stores.parse, listing.sources), *self._base]

    def write(self, target: AnyPath, overwrite: bool, keep_alive: Callable[[], None]) -> None:
        contents = functools.partial(self._contents, overwrite=overwrite)
        export_folder.place(target, contents, self._sources, overwrite, keep_alive)
        faults = []
        if lacking := ", ".join(self._lacking[:5]):
            faults.append(f"It lacks {lacking}: a state_dict() may hold only tensors and plain values")
        if not (self._listing.is_quantised or self._base_is_pretrained):
            faults += map(str, self._listing.faults)
        if faults:
            raise CheckpointError(
                f"The weights are in {target}, but the export is not complete. {'. '.join(faults)}. "
                "Mend that and call run.export, after run.load if need be, or take run.full_state_dict()."
            )
        if self._listing.is_quantised and not self._base_is_pretrained:
            warnings.warn(
                "The adapter's base differs from its pretrained files, or those are not on this host. So the "
                "adapter's file also holds the base's tensors that are not quantised. Load it onto a model "
                "with the same configuration and quantised weights as this run's.",
                ShardwiseWarning,
                stacklevel=1,
            )
        if self._listing.obstacle:
            warnings.warn(
                f"from_pretrained cannot load this export, since {self._listing.obstacle}. It holds the PEFT "
                "model's whole state_dict(): use load_state_dict, or call model.save_pretrained inside "
                "run.gathered().",
                ShardwiseWarning,
                stacklevel=1,
            )

    def _contents(self, folder: AnyPath, overwrite: bool) -> Contents:
        listing, files, texts = self._listing, dict(self._others), {}
        base = [*self._base, *(path for path, _ in self._pretrained.values())]
        # An adapter that replaces its own base must bring a copy.
        replaces_base = overwrite and any(folder.resolve() in (p.resolve(), p.resolve().parent) for p in base)
        has_model = bool(self._model) and (replaces_base or not self._base_is_pretrained)
        if has_model:
            files, texts = self._model | files, dict(self._model_texts)
        if listing.is_quantised and not self._base_is_pretrained:
            files[Path(export_folder.ADAPTER)] = self._with_unquantised
        if self._values:
            texts[Path(export_folder.VALUES)] = _json(self._values)
        if listing.adapter:
            moved = {"base_model_name_or_path": str(folder / self._subfolder), "revision": None}
            texts[Path(export_folder.ADAPTER_CONFIG)] = _json(
                listing.adapter_config | (moved if has_model else {})
            )

        def write_weights(staging: AnyPath) -> None:
            for path, file in files.items():
                metas = {key: self._metas[name] for key, name in file.items()}
                beside = {each.name: text for each, text in texts.items() if each.parent == path.parent}
                converted = listing.conversions is not None and path in self._model
                tensors = functools.partial(self._tensors, list(file.values()))
                export_folder.write_weights(staging / path, metas, tensors, beside, converted)

        # With a config.json, `from_pretrained` would build the model that it describes.
        unwanted = [Path(export_folder.CONFIG)] if listing.adapter or listing.obstacle else []
        needs = base if listing.adapter and not has_model else []
        return Contents(list(files), texts, write_weights, unwanted, needs)

    @functools.cached_property
    def _base_is_pretrained(self) -> bool:
        """Whether an adapter's base has the values that `from_pretrained` would give it."""
        paths = {path for path, _ in self._pretrained.values()}
        try:
            if not paths or self._values or not all(path.is_file() for path in paths):
                return False
            files = {path: read_header(path).tensors for path in paths}
        except (OSError, ValueError, CheckpointError):
            return False
        pairs = zip(self._pretrained.values(), self._tensors(list(self._pretrained)), strict=True)
        return all(
            key in files[path] and _was_read_from(ours, files[path][key]) for (path, key), ours in pairs
        )

    def _tensors(self, wanted: list[str]) -> Iterator[Tensor]:
        return _replay_conversions(self._steps, wanted, self._fetch)

    def _split(self, largest: int) -> dict[Path, _File]:
        """The model's files. A tensor larger than a file should be gets one to itself."""
        groups: list[dict[str, str]] = [{}] if self._listing.keys else []
        size = 0
        for key, name in self._listing.keys.items():
            if size and size + self._metas[name].nbytes > largest:
                groups.append({})
                size = 0
            groups[-1][key] = name
            size += self._metas[name].nbytes
        files = {}
        for number, group in enumerate(groups, 1):
            part = f"-{number:05}-of-{len(groups):05}" if len(groups) > 1 else ""
            files[self._subfolder / f"{self._listing.stem}{part}.safetensors"] = self._file(group)
        return files

    def _file(self, keys: Mapping[str, str]) -> _File:
        metas = {key: self._metas[name] for key, name in keys.items()}
        for key, meta in metas.items():
            if meta.dtype not in CODES:
                raise UsageError(
                    f"{key} is {meta}, which safetensors cannot hold. Use run.full_state_dict()."
                )
        return {key: keys[key] for key in widest_first(metas)}

    def _index(self) -> str:
        total = sum(self._metas[name].nbytes for name in self._listing.keys.values())
        places = {key: path.name for path, file in self._model.items() for key in file}
        return _json({"metadata": {"total_size": total}, "weight_map": places})


def _cast(name: str, meta: TensorMeta, dtype: torch.dtype) -> TensorMeta:
    """A weight of 8 bits is quantised, and means nothing in another type."""
    is_cast = name.startswith("model/") and meta.dtype.is_floating_point and meta.dtype.itemsize > 1
    return meta._replace(dtype=dtype) if is_cast else meta


def _with_dtype(config: str, dtype: torch.dtype) -> str:
    """transformers names the type in a configuration, and in those of the model's parts."""
    name = TensorMeta(dtype, ()).dtype_name
    return _json(
        json.loads(config, object_hook=lambda each: each | {"dtype": name} if each.get("dtype") else each)
    )


def _was_read_from(tensor: Tensor, stored: StoredTensor) -> bool:
    """Whether it has the stored values, or those that they round to when a model is loaded in 16 bits."""
    if tuple(tensor.shape) != stored.meta.shape:
        return False
    types = _types_on_loading(tensor.dtype)
    rest = tensor.reshape(-1)
    for block in stored.blocks():
        ours, rest = rest[: len(block)], rest[len(block) :]
        if not (types := [each for each in types if has_same_bits(block.to(each).to(ours.dtype), ours)]):
            return False
    return True


def _types_on_loading(dtype: torch.dtype) -> list[torch.dtype]:
    """Those that a weight of this type may have been loaded in."""
    return [dtype, *([torch.bfloat16, torch.float16] if dtype.is_floating_point else [])]


def _json(value: object) -> str:
    return json.dumps(value, indent=2) + "\n"


# --- Gathering whole tensors on rank 0 ---

_TAG = (1 << 22) - 1  # Out of the way of the script's own messages.


class _Gatherer:
    """Gathers the ranks' boxes on rank 0, one tensor at a time.

    Every rank builds one. Rank 0 then asks for tensors in any order, while the others `send_requested`.
    """

    def __init__(self, comm: Communicator, tensors: Mapping[str, LocalShards]) -> None:
        self._comm = comm
        self._plan = SavePlanner().plan(comm, EXPORT, local_boxes(tensors), spread=False)
        self._pieces = {
            (name, box[:2]): shards.view(box) for name, shards in tensors.items() for box in shards.boxes
        }
        self.metas = self._plan.metas

    def gather(self, name: str) -> Tensor:
        whole = self.metas[name].empty("cpu")
        self._request(name)
        for holder in self._plan.writers(name):
            for region in self._plan.regions_in(name, holder):
                if holder == 0:
                    window(whole, *region).copy_(self._pieces[name, region])
                else:
                    self._comm.recv(window(whole, *region), holder, tag=_TAG)
        return whole

    def keep_alive(self) -> None:
        """Starts the other ranks' timeouts anew, while rank 0 works alone."""
        self._request("")

    def finish(self) -> None:
        self._request(None)

    def send_requested(self) -> None:
        """Returns when rank 0 calls `finish`."""
        while (name := self._request(None)) is not None:
            for region in self._plan.regions_in(name, self._comm.rank) if name else ():
                self._comm.send(self._pieces[name, region].cpu(), 0, tag=_TAG)

    def _request(self, name: str | None) -> str | None:
        """Rank 0's `name`. No rank runs ahead, so none waits for longer than one tensor takes to write."""
        requested: str | None = decide_on_rank_0(self._comm, EXPORT, decide=lambda _: name)
        return requested


# --- Recording and replaying conversions ---
#
# transformers says in code how a model's tensors become those of its files. A checkpoint must hold that as
# data, since it is exported without the model and may run no code. So a function that splits, joins or
# transposes tensors is recorded as JSON, and replayed one tensor at a time, with only the `_OPERATIONS`.

_FUNCTIONS = ("cat", "stack")
_METHODS = (
    *("chunk", "split", "unbind", "narrow", "select", "__getitem__"),
    *("squeeze", "unsqueeze", "transpose", "permute", "t", "reshape", "view", "flatten", "unflatten"),
    *("contiguous", "clone", "new_zeros"),
)
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _FUNCTIONS},
    **{name: getattr(Tensor, name) for name in _METHODS},
    "item": lambda results, index: results[index],
}


def record_conversions(
    convert: Callable[[dict[str, Tensor]], Mapping[str, Tensor]],
    keys: Mapping[str, str],
    metas: Mapping[str, TensorMeta],
) -> tuple[dict[str, str], ConversionSteps]:
    """Runs `convert` on a state dict of meta tensors. `keys` gives each one's name in `metas`.
    Returns the result's keys, with the steps that make its new tensors."""
    state = {key: metas[name].empty("meta") for key, name in keys.items()}
    recorder = _ConversionRecorder({id(state[key]): name for key, name in keys.items()})
    with recorder:
        converted = convert(dict(state))
    return {key: recorder.name_of(tensor) for key, tensor in converted.items()}, recorder.steps


def _replay_conversions(
    steps: ConversionSteps, names: Iterable[str], fetch: Callable[[str], Tensor]
) -> Iterator[Tensor]:
    """The tensor of each name. Holds only what the last was made from, which the next often needs too."""
    cache: dict[str, Any] = {}

    def value_of(name: str) -> Any:
        if name not in cache and name in steps:
            operation, arguments, keywords = steps[name]
            options = {key: _decode(value, value_of) for key, value in keywords.items()}
            cache[name] = _OPERATIONS[operation](*_decode(arguments, value_of), **options)
        elif name not in cache:
            cache[name] = fetch(name)
        return cache[name]

    try:
        for name in names:
            for stale in cache.keys() - _ancestors(steps, name):
                del cache[stale]
            yield value_of(name)
    finally:
        cache.clear()  # `value_of` refers to itself, so only the garbage collector would free them.


class _ConversionRecorder(TorchFunctionMode):
    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.steps: dict[str, list[Any]] = {}
        self._names = names
        self._results: list[Tensor] = []
        """Kept, so that no other tensor gets the `id` of one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operation = func(*args, **(kwargs or {})), func.__name__
        parts = result if isinstance(result, tuple | list) else [result]
        if not any(isinstance(part, Tensor) for part in parts):
            if operation == "__setitem__":
                raise NotImplementedError("it writes into a tensor")
            return result
        if operation not in (*_FUNCTIONS, *_METHODS):
            raise NotImplementedError(f"it calls {operation}")
        if id(result) in self._names:  # As from `contiguous`, if there was nothing to do.
            return result
        options = {key: self._encode(value) for key, value in (kwargs or {}).items()}
        name = self._add(operation, self._encode(args), options)
        for index, part in enumerate(parts):
            self._names[id(part)] = (
                name if part is result else self._add("item", [{"$tensor": name}, index], {})
            )
            self._results.append(part)
        return result

    def name_of(self, tensor: Tensor) -> str:
        if id(tensor) not in self._names:
            raise NotImplementedError("it uses a tensor that is not in the state dict")
        return self._names[id(tensor)]

    def _add(self, *step: Any) -> str:
        name = f"converted/{len(self.steps)}"
        self.steps[name] = list(step)
        return name

    def _encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return {"$tensor": self.name_of(value)}
        if isinstance(value, list):
            return [self._encode(item) for item in value]
        if isinstance(value, tuple):
            return {"$tuple": self._encode(list(value))}
        if isinstance(value, slice):
            return {"$slice": self._encode([value.start, value.stop, value.step])}
        if value is Ellipsis:
            return {"$ellipsis": None}
        if value is None or isinstance(value, int):
            return value
        raise NotImplementedError(f"it passes a {type(value).__name__}")


def _decode(value: Any, value_of: Callable[[str], Any]) -> Any:
    match value:
        case None | int():
            return value
        case list():
            return [_decode(item, value_of) for item in value]
        case {"$tensor": name}:
            return value_of(name)
        case {"$tuple": items}:
            return tuple(_decode(items, value_of))
        case {"$slice": bounds}:
            return slice(*_decode(bounds, value_of))
        case {"$ellipsis": None}:
            return Ellipsis
    raise ValueError(f"{value!r:.40} is no argument of a conversion")


def _ancestors(steps: ConversionSteps, name: str) -> set[str]:
    """With `name` itself."""
    found, waiting = {name}, [name]
    while waiting:
        _, arguments, keywords = steps.get(waiting.pop(), (None, [], {}))
        inputs: list[str] = []
        _decode([arguments, *keywords.values()], inputs.append)
        waiting += set(inputs) - found
        found.update(inputs)
    return found
