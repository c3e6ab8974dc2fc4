"""Time and memory as linear forms, at two ends between which lies every number of recomputed blocks."""

from collections.abc import Sequence

import numpy as np

from shardwise.planner.simulation import Moment, Simulator
from shardwise.planner.space import Weights


class LinearCosts:
    def __init__(
        self, simulator: Simulator, moments: Sequence[Moment] = (), *, may_choose: bool = False
    ) -> None:
        """If a plan `may_choose` how many blocks to recompute, it can leave out those that spare nothing at
        `moments`, as the last block often does. Were the far end to pay for them, it would beat the bound."""
        self._simulator = simulator
        self.share = min(map(simulator.sparing_share, moments), default=1.0) if may_choose else 1.0
        """Of the blocks, that the far end pays to recompute."""
        weights = [simulator.memory_weights(each) for each in moments]
        self.memory = tuple(np.mean(weights, axis=0) if moments else np.zeros((2, simulator.folding.figures)))
        """With no block recomputed, and with all. The mean over moments is no more than the peak."""

    def time(self, recomputes: bool) -> Weights:
        end = self._simulator.time_weights(recomputes)
        if not recomputes or self.share == 1:
            return end
        plain = self._simulator.time_weights(False)
        calls = plain.calls + self.share * (end.calls - plain.calls)
        return Weights(calls, plain.crossings + self.share * (end.crossings - plain.crossings), end.held)
