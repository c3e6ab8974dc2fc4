"""What a run has trained on, and in how long, since `run.log` last asked."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

from shardwise._torch.compiling import outside_the_graph
from shardwise.comm.spans import Activity
from shardwise.engine.batch_size import BatchSize

if TYPE_CHECKING:
    from shardwise.run.flops import ModelFlops
    from shardwise.run.summary import Stopwatch


class Interval(NamedTuple):
    steps: int
    seconds: float
    samples: int
    tokens: int
    flops: float
    """NaN if some have not been counted."""


class Throughput:
    """The `Meter` tells it of passes and steps. It reads the clock only where training stops or goes on.

    A step is counted as it begins, so that a script may log before or after the optimizer's step. The first
    is left out once a second has begun.
    """

    def __init__(self, watch: "Stopwatch") -> None:
        self.flops: ModelFlops | None = None
        """None until the script logs."""
        self.steps_begun = 0
        self.has_own_rows = False
        """Whether the ranks have trained on rows of their own, so that none knows the whole batch."""
        self._watch = watch
        self._steps = self._samples = self._tokens = 0
        self._size: BatchSize | None = None
        """That of the open pass."""
        self._has_trained = False
        """Since the last stretch that belongs to no step."""

    def begin_step(self) -> None:
        if self.steps_begun < 2:
            self._restart()
        self.steps_begun += 1
        self._steps += 1
        self._has_trained = True

    def begin_forward(self, function: Hashable) -> None:
        """`function` tells apart the passes that do other work on batches of one size."""
        self._has_trained = True
        if self.flops:
            self.flops.begin(function)

    def note_batch(self, size: BatchSize) -> None:
        """If a pass calls the model several times, as on two views of an image, the last call counts."""
        self._size = size

    def end_pass(self) -> None:
        size, self._size = self._size, None
        if size is None:
            return
        self._has_trained = True
        self._samples += size.samples
        self._tokens += size.tokens
        self.has_own_rows |= size.is_own
        if self.flops:
            self.flops.end(size)

    def stepped(self, *, is_unseen: bool) -> None:
        """No pass of a step is seen if the script calls only parts of the model."""
        self.stop_counting()
        self.end_pass()
        if is_unseen:
            if self.steps_begun:
                self._steps += 1
            else:
                self._restart()
            self.steps_begun += 1
        self._has_trained = True

    def stop_counting(self) -> None:
        if self.flops and self.flops.is_counting:
            outside_the_graph(self.flops.stop)

    def pause(self) -> None:
        """Begins a stretch that belongs to no step. Nor does the time between two such stretches."""
        if self._has_trained:
            self._has_trained = False
            self._watch.charge(Activity.COMPUTE)

    def resume(self) -> None:
        self._watch.charge(Activity.OUTSIDE_STEP)

    def take(self) -> Interval | None:
        """Between `pause` and `resume`. None if no step has begun since the last. It waits for a GPU."""
        if not self._steps:
            return None
        self._watch.settle()
        seconds, flops = self._watch.take()[Activity.COMPUTE], self.flops.take() if self.flops else 0.0
        interval = Interval(self._steps, seconds, self._samples, self._tokens, flops)
        self._steps = self._samples = self._tokens = 0
        return interval

    def _restart(self) -> None:
        self._watch.charge(Activity.OUTSIDE_STEP)
        self._watch.then(self._watch.take)
        self._steps = self._samples = self._tokens = 0
        if self.flops:
            self.flops.forget_passes()
