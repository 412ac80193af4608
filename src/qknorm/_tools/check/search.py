"""Finding the fewest faults that explain every element of a port's outputs."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import combinations, product
from typing import Any

import numpy as np

from ..._spec.settings import Array
from .faults import Suspect, last_resorts, suspects, wrong_scale
from .probe import RISING_POSITIONS, Probe
from .result import CheckResult, Element, Fault
from .simulator import Choices, Simulator, right_choices

# As a share of a head's largest output. A port may round after every step, and may compute in
# float32 whatever it is given.
TOLERANCES = {"float64": 1e-5, "float32": 1e-5, "float16": 2**-8, "bfloat16": 2**-5}
# As a share of an angle: a port may take it in float32, as the official code does.
_ANGLE_TOLERANCE = 2**-19
_FLOAT16_SUBNORMAL = 2**-24
_ONE_TOKEN = (1, 13)  # on which nearly all wrong guesses fail, at a thirtieth of the cost


def diagnose(probe: Probe, q: Array, k: Array) -> CheckResult:
    with np.errstate(all="ignore"):
        search = _Search(probe, {"q": q, "k": k})
        worst = search.worst()
        return CheckResult(() if search.explain(()) == () else search.faults(worst), worst)


class _Search:
    def __init__(self, probe: Probe, outputs: dict[str, Array]) -> None:
        self.probe, self.outputs, self.simulator = probe, outputs, Simulator(probe)
        self.right = {side: right_choices(probe, side) for side in outputs}
        self.fits = cache(self._fits)

    def faults(self, worst: Element) -> tuple[Fault, ...]:
        known = suspects(self.probe, self.simulator, self.outputs["k"])
        last = list(last_resorts(self.probe, self.simulator, self.outputs["k"]))
        one, two = list(combinations(known, 1)), combinations(known, 2)
        # What is measured comes last, since it would hide the faults that have names.
        tries: list[tuple[Iterable[Sequence[Suspect]], bool]] = [(one, False), (two, False)]
        tries += [([()], True), (one, True), *(([(x,)], False) for x in last)]
        tries += [(product([x], known), False) for x in last]
        for groups, any_scale in tries:
            answers: dict[frozenset[str], tuple[Fault, ...]] = {}
            for group in groups:
                if faults := self.explain(group, any_scale):
                    answers.setdefault(frozenset(fault.name for fault in faults), faults)
            if len(answers) == 1:
                return answers.popitem()[1]
            if answers:
                break
        problem = f"The output differs, cause unknown. The worst element: {worst}."
        fix = "Compare each step with qknorm.reference.qk_norm."
        if options := "; ".join(" and ".join(sorted(names)) for names in answers):
            fix = f"Each of these would explain it: {options}."
        return (Fault("unknown", problem, fix),)

    def explain(
        self, group: Sequence[Suspect], any_scale: bool = False
    ) -> tuple[Fault, ...] | None:
        """The group's faults, if a port with just those would give the outputs."""
        choices = {}
        for side, right in self.right.items():
            changes = [change for suspect in group for change in getattr(suspect, side).items()]
            if len(dict(changes)) < len(changes):
                return None
            choices[side] = right._replace(**dict(changes))
        if not self.fits("k", choices["k"]):  # first, since there are fewer keys
            return None
        faults = tuple(Fault(*suspect[:3]) for suspect in group)
        if any_scale:
            unscaled = self.simulator.output("q", choices["q"]._replace(times_scaled=0))
            scale = float(np.nanmedian(self.outputs["q"] / unscaled))
            choices["q"] = choices["q"]._replace(scale=scale, times_scaled=1)
            faults += (wrong_scale(self.probe, scale),)
            if scale == 0:  # which would fit any fault of the queries
                return None
        return faults if self.fits("q", choices["q"]) else None

    def worst(self) -> Element:
        elements = []
        for side, choices in self.right.items():
            expected, allowed = self._expected_and_tolerance(side, choices)
            found = self.outputs[side]
            error = np.where(found == expected, 0, np.abs(found - expected) / allowed)
            error[np.isnan(error)] = math.inf
            at = tuple(map(int, np.unravel_index(error.argmax(), error.shape)))
            position = int(self.simulator.positions[0][at[:2]])
            figures = float(found[at]), float(expected[at]), float(error[at])
            elements.append(Element(side, at, position, *figures))
        return max(elements, key=lambda element: element.error)

    def _fits(self, side: str, choices: Choices) -> bool:
        for tokens in (_ONE_TOKEN, ...):
            expected, allowed = self._expected_and_tolerance(side, choices, tokens)
            found = self.outputs[side][tokens]
            close = np.abs(found - expected) <= allowed
            # A position that overflows float16 gives NaN.
            if not (close | (np.isnan(found) & np.isnan(expected))).all():
                return False
        return True

    def _expected_and_tolerance(
        self, side: str, choices: Choices, tokens: Any = ...
    ) -> tuple[Array, Array]:
        """The output, and how far each element may be from it."""
        expected, dtype = self.simulator.output(side, choices, tokens), self.probe.dtype
        drift = _ANGLE_TOLERANCE * np.abs(self.simulator.rotation(choices).angles[tokens])
        share = TOLERANCES[dtype] + drift
        if choices.measured:  # an error of the reading grows with the position
            beyond = self.simulator.positions.max(0)[tokens] / RISING_POSITIONS[-1]
            share = share + TOLERANCES[dtype] * beyond[..., None, None]
        if choices.overflow:  # the squares that stay in range are rounded, or underflow
            square = np.mean(self.simulator.arrays[side][tokens] ** 2, -1, keepdims=True)
            share = share + TOLERANCES["float16"] + _FLOAT16_SUBNORMAL / (square + choices.eps)
        floor = 2 * _FLOAT16_SUBNORMAL if dtype == "float16" else 0.0
        return expected, share * np.fmax.reduce(np.abs(expected), -1, keepdims=True) + floor
