"""The three rules of evidence, applied once for every method.

A method proposes a pass's layers and says what the trace shows of it. The pass may be labelled only if

1. its start is shown, so that its first layer is known to be the stack's first;
2. its depth is known from something other than the count being labelled;
3. every layer is seen: none is lost or skipped, its end is shown, and nothing of another pass lies between.
"""

from __future__ import annotations

from dataclasses import dataclass

from layertrack.evidence.advice import Remedy


@dataclass(frozen=True)
class Fault:
    """Why a pass is left out."""

    reason: str
    remedy: Remedy | str = ""  # a sentence only where it holds whatever the trace has, as one about a flag does
    is_final: bool = True  # otherwise a weaker method may yet show what this one does not


START_NOT_SHOWN = Fault("its start is not shown, so its first layer could be any layer", Remedy.WHOLE_PASS, False)
END_NOT_SHOWN = Fault("its end is not shown, so more layers may have followed", Remedy.WHOLE_PASS, False)


@dataclass
class Shown:
    """What a method saw of one pass."""

    start: bool
    end: bool
    mixed: Fault | None = None  # its layers cannot be told apart, from one another or from another pass's
    lost: Fault | None = None  # records are missing inside it
    gap: Fault | None = None  # a layer may lie outside the proposed ones
    depth: Fault | None = None  # the layers can be counted in two ways, and nothing says which

    def joined(self, other: Shown) -> Shown:
        """Of a pass that has the faults of both."""
        return Shown(
            self.start and other.start,
            self.end and other.end,
            self.mixed or other.mixed,
            self.lost or other.lost,
            self.gap or other.gap,
            self.depth or other.depth,
        )


def judge(shown: Shown) -> Fault | None:
    """The fault that best explains the pass. Lost records come before the end, since they may have taken it along."""
    return (
        shown.mixed
        or (None if shown.start else START_NOT_SHOWN)
        or shown.lost
        or (None if shown.end else END_NOT_SHOWN)
        or shown.gap
        or shown.depth
    )
