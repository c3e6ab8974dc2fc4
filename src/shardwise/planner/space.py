"""A set of options for each variable, and the cheapest way to take one of each."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardwise.flow.flow import SUMMED, Form
from shardwise.layout import Shard
from shardwise.planner.folding import Variable
from shardwise.planner.options import Catalogue, Choice, Option
from shardwise.planner.terms import Costs, Picks, Terms
from shardwise.rules.call import Spec

TIE = 1e-12  # seconds: of two free ways, the one that changes no layout wins


class Allowed(NamedTuple):
    """What a variable may do along one axis."""

    strategies: tuple[int, ...]
    stages: tuple[int, ...] = (0, 1, 2, 3)  # of ZeRO, if it is a parameter whose gradient is summed there


@dataclass(frozen=True, eq=False)
class Weights:
    """How often each thing counts towards the objective."""

    calls: Costs  # by variable
    crossings: Costs  # by link
    held: Costs  # by figure of memory, in seconds for each


class Solution:
    """One option for each variable."""

    def __init__(self, catalogue: Catalogue, options: Sequence[Option]) -> None:
        self.catalogue, self.options = catalogue, options
        self.seconds = np.array([option.seconds for option in options])
        crossings = [
            catalogue.crossing(
                link, options[link.maker].layouts[link.made], options[link.reader].layouts[link.read]
            )
            for link in catalogue.folding.links
        ]
        self.transfers, self.copies = np.array(crossings).reshape(-1, 2).T
        """The seconds of each link, and the bytes of the new tensor that it makes, if it makes one."""
        self.figures = np.array([*itertools.chain.from_iterable(o.figures for o in options), *self.copies])
        """The variables' figures of memory, and then the links'."""

    def value(self, weights: Weights) -> float:
        return float(
            self.seconds @ weights.calls + self.transfers @ weights.crossings + self.figures @ weights.held
        )


class Menu:
    """Some of one variable's options, as arrays."""

    def __init__(self, options: Sequence[Option]) -> None:
        self.options = options
        self.places = {option.choice: place for place, option in enumerate(options)}
        self.seconds = np.array([option.seconds for option in options])
        self.figures = np.array([option.figures for option in options])
        self.layouts = np.array([option.layouts for option in options]).T


@dataclass(frozen=True, eq=False)
class Space:
    catalogue: Catalogue
    menus: Sequence[Menu]
    crossings: Sequence[tuple[Costs, Costs]]  # each link's seconds and bytes, by the options at its ends

    def terms(self, weights: Weights) -> Terms:
        folding = self.catalogue.folding
        held, offsets = weights.held, folding.offsets.tolist()
        holds = np.add.reduceat(np.append(held, 0), folding.offsets) > 0
        unary = {}
        for at, (menu, calls) in enumerate(zip(self.menus, weights.calls.tolist(), strict=True)):
            unary[at] = menu.seconds * calls
            if holds[at]:
                unary[at] += menu.figures @ held[offsets[at] : offsets[at + 1]]
        terms = Terms(unary)
        counts = zip(weights.crossings.tolist(), held[offsets[-1] :].tolist(), strict=True)
        for link, (seconds, copies), (count, rent) in zip(folding.links, self.crossings, counts, strict=True):
            terms.add(link.maker, link.reader, seconds * count + copies * rent if rent else seconds * count)
        return terms

    def picks(self, choices: Sequence[Choice | None]) -> Picks:
        """For those variables whose menus have the choice."""
        pairs = enumerate(zip(self.menus, choices, strict=True))
        return {at: menu.places[choice] for at, (menu, choice) in pairs if choice and choice in menu.places}

    def solution(self, picks: Picks) -> Solution:
        return Solution(self.catalogue, [menu.options[picks[at]] for at, menu in enumerate(self.menus)])


class Spaces:
    """Makes the spaces of one catalogue. They share their menus and the prices between those."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self._menus: dict[object, Menu] = {}
        self._prices: dict[object, tuple[Costs, Costs]] = {}

    def menu(
        self, variable: Variable, allowed: tuple[Allowed, ...], centre: Choice | None, radius: int
    ) -> Menu:
        """The allowed options that differ from `centre` on at most `radius` axes. Without one, all."""
        if (key := (variable.form, variable.stored, allowed, centre, radius)) not in self._menus:
            options = (
                option
                for choice in _ball([each.strategies for each in allowed], centre, radius)
                for option in self.catalogue.options(variable, choice)
                if not variable.stored or _is_allowed(option, allowed, bool(variable.stored.spec.shape))
            )
            self._menus[key] = Menu(_distinct(self.catalogue, variable.form, options))
        return self._menus[key]

    def of(self, menus: Sequence[Menu]) -> Space:
        catalogue, links = self.catalogue, self.catalogue.folding.links
        keys = [
            (menus[e.maker], e.made, menus[e.reader], e.read, e.spec.dtype, e.surcharge, e.keeps)
            for e in links
        ]
        fresh = {key: link for key, link in zip(keys, links, strict=True) if key not in self._prices}
        sources: dict[Spec, list[int]] = defaultdict(list)
        for link in fresh.values():
            sources[link.spec] += menus[link.maker].layouts[link.made].tolist()
        for spec, numbers in sources.items():
            catalogue.routes(spec).prepare(numbers)
        for key, link in fresh.items():
            made, read = menus[link.maker].layouts[link.made], menus[link.reader].layouts[link.read]
            seconds, copies = catalogue.crossings(link, made, read)
            self._prices[key] = seconds + TIE * (made[:, None] != read), copies
        return Space(catalogue, menus, [self._prices[key] for key in keys])


def _distinct(catalogue: Catalogue, form: Form, options: Iterable[Option]) -> list[Option]:
    """Of splits that cut at the same places, the coarsest is kept: it stays right at other sizes."""
    tables = [catalogue.layouts(spec.shape).plain for spec in form.tensors]

    def coarseness(option: Option) -> int:
        placements = (each for index in option.choice for each in form.strategies[index].placements)
        return sum(each.block for each in placements if isinstance(each, Shard))

    kept: dict[object, Option] = {}
    for option in options:
        key = (option.zero, option.sharded, *map(np.ndarray.item, tables, option.layouts))
        if key not in kept or coarseness(option) > coarseness(kept[key]):
            kept[key] = option
    return list(kept.values())


def _ball(strategies: Sequence[Sequence[int]], centre: Choice | None, radius: int) -> Iterable[Choice]:
    if centre is None or radius >= len(centre):
        return itertools.product(*strategies)
    return dict.fromkeys(
        choice
        for free in itertools.combinations(range(len(centre)), radius)
        for choice in itertools.product(
            *(s if a in free else centre[a : a + 1] for a, s in enumerate(strategies))
        )
    )


def _is_allowed(option: Option, allowed: Sequence[Allowed], has_rows: bool) -> bool:
    return not has_rows or all(
        index != SUMMED or option.zero * (axis in option.sharded) in each.stages
        for axis, (index, each) in enumerate(zip(option.choice, allowed, strict=True))
    )
