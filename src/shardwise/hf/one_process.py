"""Shows transformers and Accelerate one process, whose batch is that of all the ranks.

See [Note: one process]. Both libraries read the job from Accelerate's shared state, and the batch sizes from
the arguments. Those are changed only while a trainer works, so the script still sees what it wrote.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Self

from accelerate.utils import DistributedType
from transformers import TrainingArguments

from shardwise._utils import schema
from shardwise._utils.files import read_user_file
from shardwise.comm import DEFAULT_TIMEOUT
from shardwise.comm.communicator import Communicator
from shardwise.comm.connect import connect
from shardwise.comm.world import current_world
from shardwise.errors import CheckpointError, UsageError
from shardwise.run.frameworks import devices_in_batch, replaced
from shardwise.sync import policies

_REFUSED = {
    "deepspeed": "choose a strategy",
    "fsdp": "choose a strategy",
    "parallelism_config": "choose a strategy",
    "auto_find_batch_size": "set a batch size, since ranks need not run out of memory together",
    "bf16_full_eval": "use bf16=True, or load the model in that type",
    "fp16_full_eval": "use fp16=True, or load the model in that type",
    "save_on_each_node": "give an output_dir that all hosts can reach",
    "use_vllm": "let the sharded model generate",
    "use_transformers_continuous_batching": "let the sharded model generate",
}
_SIZES_FILE, _MOST_BYTES = "batch_sizes.json", 1 << 16


class _BatchSizes(schema.Record, frozen=True):
    per_device: Annotated[int, schema.within(1, 1 << 40)]
    total: Annotated[int, schema.within(1, 1 << 40)]


class _Barrier:
    """It is part of the arguments, which a callback may copy or pickle."""

    def __init__(self, comm: Communicator | None = None) -> None:
        self.comm = comm

    def __call__(self) -> None:
        if self.comm:
            self.comm.barrier()

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class OneProcess:
    """With local batches the libraries see the job as it is, and share out the rows themselves."""

    def __init__(
        self, args: TrainingArguments, options: Mapping[str, Any], global_batch_size: int | None
    ) -> None:
        for name, remedy in _REFUSED.items():
            if getattr(args, name, None):
                raise UsageError(f"{name} does not work with sw.hf.distributed. Drop it, and {remedy}.")
        self.comm = connect(options.get("backend"), timeout=options.get("timeout", DEFAULT_TIMEOUT))
        self._barrier = _Barrier(self.comm)
        sync = options.get("sync")
        has_local_sgd = sync is not None and policies.resolve(sync).has_local_sgd_phase
        self.is_global = options.get("batch") != "local" and not has_local_sgd
        self._args, self._fixed_total = args, global_batch_size
        self._total, self._is_total_used = global_batch_size, False
        self._per_device = args.per_device_train_batch_size, args.per_device_eval_batch_size
        """As the script wrote them."""
        self._check_job()
        world = current_world(DEFAULT_TIMEOUT)
        local_rank = world.hosts[: world.rank].count(world.hosts[world.rank])
        self._identity = {"process_index": self.comm.rank, "local_process_index": local_rank}

    @contextlib.contextmanager
    def shown(self, *states: object) -> Iterator[None]:
        """`states` are Accelerate's, besides that of the arguments."""
        args, job = self._args, self._job()
        self._per_device = args.per_device_train_batch_size, args.per_device_eval_batch_size
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(args, self._arguments()))
            for state in (args.distributed_state, *states):
                vars(state).update(self._identity)  # For good, or after training all ranks might write.
                stack.enter_context(replaced(state, job))
            yield

    def for_preparing_data(self) -> contextlib.AbstractContextManager[None]:
        """Before `shown`, its batch sizes. A resumed run cannot change them afterwards."""
        self._is_total_used = True
        return replaced(self._args, self._batch_sizes())

    def is_for(self, args: TrainingArguments) -> bool:
        return args is self._args

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Inside `shown`, for the rank that saves. It waits for none, and has the script's batch sizes."""
        train, evaluation = self._per_device
        sizes = {"per_device_train_batch_size": train, "per_device_eval_batch_size": evaluation}
        with (
            replaced(self._args, sizes | {"distributed_state": None}),
            replaced(self._barrier, {"comm": None}),
        ):
            yield

    def save(self, folder: Path) -> None:
        sizes = {"per_device": self._per_device[0], "total": self._total_batch()}
        (folder / _SIZES_FILE).write_text(json.dumps(sizes))

    def resume(self, folder: Path) -> None:
        """An unchanged script goes on with the batch that it had, on however many ranks.

        Trainer finds its place in the data by counting batches, so with another size it would repeat or miss
        samples.
        """
        text = read_user_file(path := folder / _SIZES_FILE, "checkpoint", _MOST_BYTES, error=CheckpointError)
        remedy = "Resume from another checkpoint."
        with schema.naming(str(path), CheckpointError):
            saved = schema.convert(schema.parse_json(text, remedy), _BatchSizes, remedy)
        if self._fixed_total is None and saved.per_device == self._per_device[0]:
            if self._is_total_used and saved.total != self._total_batch():
                raise UsageError(
                    f"{folder} was trained with batches of {saved.total} rows, but the trainer has prepared "
                    f"its data for {self._total_batch()}. "
                    f"Pass sw.hf.distributed global_batch_size={saved.total}."
                )
            self._total = saved.total
            vars(self._args).update(self._batch_sizes())

    def _check_job(self) -> None:
        args, comm = self._args, self.comm
        if args.use_cpu and comm.device.type != "cpu":
            raise UsageError("use_cpu=True, but the job has GPUs. Pass sw.hf.distributed backend='gloo' too.")
        if not self.is_global and args.world_size != comm.world_size:
            raise UsageError(
                f"With local batches Trainer shares out the rows itself, but it sees {args.world_size} of "
                f"{comm.world_size} ranks. Use shardwise run or torchrun, and on a CPU set use_cpu=True."
            )

    def _job(self) -> dict[str, Any]:
        if not self.is_global:
            return {}
        return {
            "distributed_type": DistributedType.NO,
            "num_processes": 1,
            "device": self.comm.device,
            "wait_for_everyone": self._barrier,
        }

    def _arguments(self) -> dict[str, Any]:
        args = self._args
        values = self._batch_sizes() | {"_setup_devices": self.comm.device, "_n_gpu": min(args.n_gpu, 1)}
        if hasattr(args, "model_init_kwargs"):  # TRL would spread one process's second model over all GPUs.
            values["model_init_kwargs"] = {"device_map": None} | (args.model_init_kwargs or {})
        return values

    def _total_batch(self) -> int:
        return self._total or self._per_device[0] * devices_in_batch(self.comm.world_size)

    def _batch_sizes(self) -> dict[str, Any]:
        total, processes = self._total_batch(), 1 if self.is_global else self.comm.world_size
        if total % processes:
            raise UsageError(
                f"With local batches Trainer gives each rank as many rows, and {processes} ranks cannot "
                f"share {total}. Pass another global_batch_size, or drop batch='local'."
            )
        train, evaluation = self._per_device
        sizes = {
            "per_device_train_batch_size": total // processes,
            "per_device_eval_batch_size": max(1, round(evaluation * Fraction(total, train * processes))),
        }
        if steps := getattr(self._args, "steps_per_generation", None):
            sizes["generation_batch_size"] = total * steps
        return sizes
