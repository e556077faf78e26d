"""What a step could save: in operators below what the GPU can reach, in exposed communication and in idle time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from layertrack.analysis import operators as op
from layertrack.analysis.figures import Figures, Group
from layertrack.analysis.idle import REST
from layertrack.analysis.rates import Operator, Rate, Rates

OPERATOR, COMMUNICATION, IDLE = "operator", "communication", "idle"
_WORTH_LISTING = 0.005  # of a step


class Item(NamedTuple):
    name: str
    what: str
    time_ns: float  # in a step
    saving_ns: float | None  # None where its limit is not known
    group: Group | None = None  # an operator's
    rate: Rate | None = None  # in the kind of layer in which it takes longest


class Headroom(NamedTuple):
    groups: list[int]  # the groups of passes that run in these steps
    total_ns: float
    is_of_a_step: bool  # else of the layers of one pass
    items: list[Item]  # the longest first

    @property
    def ranked(self) -> list[Item]:
        worth = [item for item in self.items if (item.saving_ns or 0) > _WORTH_LISTING * self.total_ns]
        return sorted(worth, key=lambda item: -(item.saving_ns or 0))

    @property
    def near_limit(self) -> list[Item]:
        return [item for item in self.items if item.rate and item.rate.is_near_limit and not item.saving_ns]


def headrooms_of(figures: Figures, rates: Rates) -> Iterator[Headroom]:
    """One for each group of like steps, with all its stacks and directions."""
    together: defaultdict[object, list[int]] = defaultdict(list)
    for at, group in enumerate(figures.groups):
        if any(rates.operators[at].values()):
            together[group.steps if group.per_step else at].append(at)
    for numbers in together.values():
        first = figures.groups[numbers[0]]
        items = list(_operators(numbers, figures, rates))
        if steps := first.steps if first.per_step else None:
            exposed_ns: float = steps.communication_ns
            idle_ns = {cause.name: cause.idle_ns for cause in steps.idle.causes}
        else:
            exposed_ns = sum(item.time_ns for item in items if item.name == op.COMMUNICATION)
            idle_ns = {"gaps in the layers": first.layers_idle_ns}
        items = [item for item in items if item.name != op.COMMUNICATION]
        items.append(Item(op.COMMUNICATION, COMMUNICATION, exposed_ns, exposed_ns))
        # The rest of the idle time is many causes, and nothing that one change could mend.
        items += [Item(name, IDLE, ns, None if name == REST.name else ns) for name, ns in idle_ns.items()]
        items.sort(key=lambda item: -item.time_ns)
        yield Headroom(numbers, (steps.total_ns if steps else first.layers_ns) or 1, bool(steps), items)


def _operators(numbers: list[int], figures: Figures, rates: Rates) -> Iterator[Item]:
    runs: defaultdict[tuple[str, str, str], list[tuple[float, Operator]]] = defaultdict(list)
    groups: dict[tuple[str, str, str], Group] = {}
    for at in numbers:
        group = figures.groups[at]
        for kind in group.kinds:
            for operator in rates.operators[at][kind.letter]:
                key = operator.name, group.first.stack, group.first.direction
                runs[key].append(((group.per_step or 1) * len(kind.layers) * operator.own_ns, operator))
                groups.setdefault(key, group)
    return (_item(key[0], own, groups[key]) for key, own in runs.items())


def _item(name: str, runs: list[tuple[float, Operator]], group: Group) -> Item:
    rated = [(time_ns, one.rate) for time_ns, one in runs if isinstance(one.rate, Rate) and one.rate.reached]
    savings_ns = [0 if rate.is_near_limit else time_ns * max(1 - (rate.reached or 1), 0) for time_ns, rate in rated]
    longest = max(rated, key=lambda run: run[0])[1] if rated else None
    return Item(name, OPERATOR, sum(time_ns for time_ns, _ in runs), sum(savings_ns) if rated else None, group, longest)
