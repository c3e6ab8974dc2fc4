"""Finds the quickest plan that fits in memory.

Memory is given a price in seconds, so that each solve stays integral and quick (a Lagrangian relaxation).
Every price yields a lower bound and a candidate. A liveness simulation says whether the candidate fits, and
how few blocks it must recompute for that.
"""

import bisect
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from shardwise.cost.fabric import Fabric
from shardwise.plan import Prediction
from shardwise.planner.ilp import Minimum
from shardwise.planner.simulation import Moment, Peak, Simulator
from shardwise.planner.space import LayoutSearch, Solution, Solved, Weights


class LinearCosts:
    """Time and memory as linear forms at two ends: with no block recomputed, and with all.

    Every other number of recomputed blocks lies between them.
    """

    def __init__(
        self, simulator: Simulator, moments: Sequence[Moment] = (), *, may_choose: bool = False
    ) -> None:
        """If a plan `may_choose` how many blocks to recompute, it can leave out those that save no memory at
        `moments`, as the last block often does. If the far end paid for them, a plan could beat the bound."""
        self._simulator = simulator
        self.share = min(map(simulator.sparing_share, moments), default=1.0) if may_choose else 1.0
        """The fraction of the blocks that the far end pays to recompute."""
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


_CLOSE_ENOUGH = 0.002
_LADDER = (0.1, 1.0, 10.0, 1000.0)  # prices of all the memory, as multiples of the step's time
_MOST_PRICES, _MOST_MOMENTS, _MOST_INTERPOLATIONS = 8, 3, 3


@dataclass(frozen=True, eq=False)
class Candidate:
    solution: Solution
    simulator: Simulator
    recomputed: tuple[int, ...]  # how many blocks, on each rank of the pipeline
    predicted: Prediction


class Point(NamedTuple):
    """A solution with no block recomputed or with all, and its linear time and memory."""

    solution: Solution
    recomputes: bool
    seconds: float
    bytes: float


class BudgetSearch:
    def __init__(
        self, search: LayoutSearch, simulator: Simulator, link: Fabric, budget: float, recompute: bool | None
    ) -> None:
        self.search, self.simulator, self._link, self._budget = search, simulator, link, budget
        self._modes = (False, True) if recompute is None and any(simulator.blocks) else (bool(recompute),)
        self.best: Candidate | None = None
        self.smallest: Candidate | None = None
        """The candidate that needs the least memory, if any did not fit."""
        self.seen: list[Prediction] = []
        self.bound = self.lp_bound = 0.0
        self.floor = 0.0
        """The bound if memory were free."""
        self.minimum: Minimum | None = None
        """The solve that gave the bound."""
        self.binds = False
        self.mixed = 0
        """On how many variables the two plans differ whose mixture is the LP's optimum."""
        self._ceiling, self._content = np.inf, False
        self._recomputing: float | None = None
        self._moments: list[Moment] = []
        self._costs = LinearCosts(simulator)
        self._certifying = (0.0, self._costs)

    @property
    def seconds(self) -> float:
        return self.best.predicted.step_seconds if self.best else np.inf

    @property
    def may_recompute_some(self) -> bool:
        """Whether the number of recomputed blocks is a choice, and memory forces it."""
        return self.binds and len(self._modes) > 1

    def run(self, ceiling: float = np.inf, *, content: bool = False) -> None:
        """Stops once the bound shows that no plan will beat `ceiling`: at once if `content`, and otherwise
        when one that fits is known. After the search has been widened, it can be run again."""
        self._ceiling, self._content = ceiling, content
        self.minimum, self.mixed, self._moments, self._recomputing = None, 0, [], None
        fastest = self._priced(0.0)
        self.floor = self.bound
        self.binds = not self._fits(fastest)
        tight = fastest
        while self.binds and len(self._moments) < _MOST_MOMENTS and not self._is_done():
            if (moment := self._peak(tight).moment) in self._moments:
                break
            self._watch(moment)
            loose = self._point(fastest.solution, fastest.recomputes)
            for factor in _LADDER:
                tight = self._priced(factor * fastest.seconds / self._peak(fastest).total)
                if self._fits(tight):
                    tight = self._narrow(loose, tight)
                    break
                loose = tight
            else:
                if tight.bytes > self._budget:  # Nothing can fit.
                    break

    def run_once(self) -> Candidate:
        """The quickest layouts, with as much recomputed as they need: enough where there is little choice."""
        return self.fitted(self.search.solve(self._weights(0.0, self._modes[0])).solution)

    def explore(self) -> None:
        """Adds plans on the way from the quickest to the smallest, whatever the budget."""
        fastest = self._point(self.search.solve(self._weights(0.0, self._modes[0])).solution, self._modes[0])
        if not self._moments:
            self._watch(self._peak(fastest).moment)
        for factor in (0.0, 0.03, 0.3, 3.0):
            weights = self._weights(factor * fastest.seconds / self._peak(fastest).total, self._modes[0])
            solution = self.search.solve(weights).solution
            shares = (0, 0.25, 0.5, 0.75, 1) if len(self._modes) > 1 else self._modes
            for counts in {tuple(round(len(b) * share) for b in self.simulator.blocks) for share in shares}:
                self.seen.append(self.simulator.predict(solution, counts, self._link))

    def certify(self) -> None:
        """A seeded search's bounds hold near the plans that it passed. This gives one near the best."""
        if self.best and not self.search.is_full and (self.binds or self.objective(self.best) < self.bound):
            (price, self._costs), self.minimum, centre = self._certifying, None, self.best.solution
            modes = self._modes if price else self._modes[:1]
            self._note(price, [self.search.around(centre, self._weights(price, mode)) for mode in modes])

    def fitted(self, solution: Solution, simulator: Simulator | None = None) -> Candidate:
        """`solution` with the fewest blocks recomputed that let it fit, or with all that may be."""
        simulator = simulator or self.simulator
        counts = tuple(
            self._recomputed(solution, simulator, rank) for rank in range(simulator.pipeline.ranks)
        )
        return Candidate(solution, simulator, counts, simulator.predict(solution, counts, self._link))

    def consider(self, solution: Solution, simulator: Simulator | None = None) -> None:
        if self.best and self.simulator.pipeline.ranks == 1 and self._cannot_win(solution):
            return
        candidate = self.fitted(solution, simulator)
        predicted = candidate.predicted
        self.seen.append(predicted)
        if predicted.peak_bytes > self._budget:
            if not self.smallest or predicted.peak_bytes < self.smallest.predicted.peak_bytes:
                self.smallest = candidate
        elif not self.best or predicted.step_seconds < self.best.predicted.step_seconds:
            self.best = candidate

    def objective(self, candidate: Candidate) -> float:
        """The linear form of a candidate's time. Without a pipeline that is its predicted time."""
        if self.simulator.pipeline.ranks == 1:
            return candidate.predicted.step_seconds
        seconds = self._point(candidate.solution, False).seconds
        # The rank that recomputes most sets the pace.
        ranks = zip(candidate.recomputed, candidate.simulator.blocks, strict=True)
        if share := max(count / max(len(blocks), 1) for count, blocks in ranks):
            seconds += share * (self._point(candidate.solution, True).seconds - seconds)
        return seconds

    def _cannot_win(self, solution: Solution) -> bool:
        """Whether it is too slow even if every block that it recomputes saves as much as the first.

        Finding the true number of blocks takes a new timeline for each one tried.
        """
        plain = self._point(solution, self._modes[0]).seconds
        if plain >= self.seconds or len(self._modes) == 1:
            return plain >= self.seconds
        peak, peak_with_one = (self.simulator.peak(solution, 0, count).total for count in (0, 1))
        if peak <= self._budget or peak_with_one >= peak:
            return False
        share = (peak - self._budget) / (peak - peak_with_one) / len(self.simulator.blocks[0])
        extra = solution.value(self.simulator.time_weights(True)) - plain
        return plain + min(share, 1) * extra >= self.seconds

    def _recomputed(self, solution: Solution, simulator: Simulator, rank: int) -> int:
        @functools.cache
        def excess(count: int) -> float:
            return simulator.peak(solution, rank, count).total - self._budget

        blocks = len(simulator.blocks[rank])
        return _first_fit(excess, blocks * self._modes[0], blocks * self._modes[-1])

    def _narrow(self, loose: Point, tight: Point) -> Point:
        """Closes in on the price at which plans begin to fit. Returns the last that does not."""
        for _ in range(_MOST_PRICES):
            if loose.bytes <= tight.bytes or tight.seconds <= loose.seconds or self._is_done():
                break
            price = (tight.seconds - loose.seconds) / (loose.bytes - tight.bytes)
            point = self._priced(price)
            if point.seconds + price * point.bytes >= (loose.seconds + price * loose.bytes) * (1 - 1e-6):
                break
            loose, tight = (loose, point) if self._fits(point) else (point, tight)
        self.mixed = sum(a != b for a, b in zip(loose.solution.options, tight.solution.options, strict=True))
        self.mixed += loose.recomputes != tight.recomputes
        if not self._is_done():
            for recomputes in {loose.recomputes, tight.recomputes}:
                self._blend(loose, tight, recomputes)
        return loose

    def _blend(self, loose: Point, tight: Point, recomputes: bool) -> None:
        """Takes from the plan that fits only as much as is needed, the cheapest bytes first."""
        start, goal = loose.solution, tight.solution
        base = self._point(start, recomputes)

        def price(part: list[int]) -> float:
            point = self._point(_with(start, goal, part), recomputes)
            saved = base.bytes - point.bytes
            return (point.seconds - base.seconds) / saved if saved > 0 else np.inf

        parts = sorted(_differences(start, goal), key=price)

        def blended(count: int) -> Solution:
            return _with(start, goal, [variable for part in parts[:count] for variable in part])

        def fits(count: int) -> bool:
            return self._fits(self._point(blended(count), recomputes))

        enough = bisect.bisect_left(range(len(parts)), True, key=fits)
        for count in {enough, max(enough - 1, 0)}:  # Recomputing a little more may do for the last part.
            self.consider(blended(count))

    def _priced(self, price: float) -> Point:
        modes = self._modes if price else self._modes[:1]
        solves = [self.search.solve(self._weights(price, modes[0]))]
        if len(modes) > 1 and solves[0].minimum.bound > self._recomputing_bound():
            solves.append(self.search.solve(self._weights(price, True)))
        self._note(price, solves)
        points = [self._point(solved.solution, mode) for solved, mode in zip(solves, modes, strict=False)]
        return min(points, key=lambda point: point.seconds + price * point.bytes)

    def _recomputing_bound(self) -> float:
        """No plan that recomputes every block is quicker, so below this none needs solving for."""
        if self._recomputing is None:
            self._recomputing = self.search.solve(self._weights(0.0, True)).minimum.bound
        return self._recomputing

    def _note(self, price: float, solves: Sequence[Solved]) -> None:
        for solved in solves:
            self.consider(solved.solution)
        least = min((solved.minimum for solved in solves), key=lambda minimum: minimum.bound)
        memory_cost = price * self._budget
        if least.bound - memory_cost > self.bound or self.minimum is None:
            self.bound, self.minimum, self._certifying = (
                least.bound - memory_cost,
                least,
                (price, self._costs),
            )
            self.lp_bound = min(solved.minimum.lp_objective for solved in solves) - memory_cost

    def _watch(self, moment: Moment) -> None:
        """Prices memory at one more moment."""
        self._moments.append(moment)
        costs = LinearCosts(self.simulator, self._moments, may_choose=len(self._modes) > 1)
        if costs.share != self._costs.share:
            self._recomputing = None
        self._costs = costs

    def _weights(self, price: float, recomputes: bool) -> Weights:
        return replace(self._costs.time(recomputes), held=price * self._costs.memory[recomputes])

    def _point(self, solution: Solution, recomputes: bool) -> Point:
        time, memory = self._costs.time(recomputes), self._costs.memory[recomputes]
        return Point(solution, recomputes, solution.value(time), float(solution.figures @ memory))

    def _peak(self, point: Point) -> Peak:
        counts = (len(blocks) * point.recomputes for blocks in self.simulator.blocks)
        peaks = (self.simulator.peak(point.solution, *each) for each in enumerate(counts))
        return max(peaks, key=lambda peak: peak.total)

    def _fits(self, point: Point) -> bool:
        return self._peak(point).total <= self._budget

    def _is_done(self) -> bool:
        if self.best is None:
            return self._content and self.bound >= self._ceiling
        close = self.bound * (1 + _CLOSE_ENOUGH + 2 * self.search.gap)
        return self.bound >= self._ceiling or self.objective(self.best) <= close


def _first_fit(excess: Callable[[int], float], low: int, high: int) -> int:
    """The least count with no excess, or else `high`. Each count tried takes a new timeline, and blocks
    mostly save alike, so this interpolates before it bisects."""
    if excess(low) <= 0 or low == high:
        return low
    if excess(high) > 0:
        return high
    tries = 0
    while high - low > 1:
        tries += 1
        share = excess(low) / (excess(low) - excess(high)) if tries <= _MOST_INTERPOLATIONS else 0.5
        count = min(low + math.ceil(share * (high - low)), high - 1)
        low, high = (low, count) if excess(count) <= 0 else (count, high)
    return high


def _differences(one: Solution, other: Solution) -> Iterator[list[int]]:
    """The variables on which two solutions differ, in sets that can be swapped independently."""
    parts = {at: [at] for at, (a, b) in enumerate(zip(one.options, other.options, strict=True)) if a != b}
    for edge in one.catalogue.folding.edges:
        a, b = parts.get(edge.maker), parts.get(edge.reader)
        if a and b and a is not b:
            small, large = sorted((a, b), key=len)
            large += small
            parts.update(dict.fromkeys(small, large))
    return (part for at, part in parts.items() if part[0] == at)


def _with(base: Solution, other: Solution, variables: Sequence[int]) -> Solution:
    options = list(base.options)
    for variable in variables:
        options[variable] = other.options[variable]
    return Solution(base.catalogue, options)
