"""Finds where an error comes from: runs each step in fp32 and in float64, and gives its share of the final error."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bn3dlab.core.case import Array, Arrays, Case, ulp_of
from bn3dlab.operators.base import Operator
from bn3dlab.operators.numerics import Step, first_overflows, leading_to, run
from bn3dlab.precision.measures import Element, Measures

SAMPLED_ELEMENTS = 1 << 18


@dataclass
class Origin:
    """Holds the error of one chain of steps in plain fp32. A kernel's own intermediates cannot be seen."""

    step: str
    result: str  # the chain's last value
    max_ulp: float = 0.0  # of that value against float64, in fp32
    share: float = 0.0  # of all that the chains move an element by; the mean over the elements
    meaning: str = ""  # what the chain works out, where the operator's numerics have a `legend`


def _chains(steps: Sequence[Step], narrow: Arrays, operands: Arrays) -> Iterator[tuple[Step, Array]]:
    """Yields each chain's last step, and how far the output moves when that chain joins those before it in fp32.

    The rest is done in float64, so the moves add up to the whole error.
    """
    output, done = steps[-1].name, dict[str, Array]()
    before = run(steps, operands, np.float64)[output]
    for _, group in itertools.groupby(steps, lambda step: step.chain):
        chain = list(group)
        done |= {step.name: narrow[step.name] for step in chain}
        after = run(steps, operands, np.float64, done)[output]
        yield chain[-1], after - before
        before = after


def breakdown(operator: Operator, case: Case, inputs: Arrays, output: str, dtype: Any) -> list[Origin]:
    """Returns each chain's error, over evenly spread pieces and the elements that are finite throughout."""
    numerics = operator.numerics
    steps = leading_to([output], numerics.steps(case))
    origins: dict[str, Origin] = {}
    count = 0
    stride = max(case.elements // SAMPLED_ELEMENTS, 1)
    for operands in itertools.islice(numerics.pieces(case, inputs), 0, None, stride):
        narrow, wide = run(steps, operands, np.float32), run(steps, operands, np.float64)
        moves = [(Origin(step.chain, step.name), move) for step, move in _chains(steps, narrow, operands)]
        if np.dtype(dtype) != np.float32:
            moves.append((Origin("cast", output), narrow[output].astype(dtype).astype(np.float64) - narrow[output]))
        total = np.sum([abs(move) for _, move in moves], axis=0)
        usable = np.isfinite(total) & (total > 0)
        count += int(np.count_nonzero(usable))
        for new, move in moves:
            origin, name = origins.setdefault(new.step, new), new.result
            ulps = abs(narrow[name] + (move if new.step == "cast" else 0) - wide[name]) / ulp_of(wide[name], np.float32)
            origin.max_ulp = max(origin.max_ulp, float(ulps.max(where=np.isfinite(ulps), initial=0)))
            origin.share += float((abs(move) / total).sum(where=usable))
    for origin in origins.values():
        origin.share /= max(count, 1)
        origin.meaning = {"cast": "round to the output's dtype", **numerics.legend}.get(origin.step, "")
    return list(origins.values())


def explain(operator: Operator, case: Case, inputs: Arrays, output: str, measures: Measures) -> None:
    """Gives the worst elements their inputs and their steps."""
    steps, start = leading_to([output], operator.numerics.steps(case)), 0
    elements = [*measures.worst, *filter(None, [measures.worst_relative])]
    for operands in operator.numerics.pieces(case, inputs):
        size = math.prod(np.broadcast_shapes(*(operand.shape for operand in operands.values())))
        size = size * measures.elements // case.elements  # an output may have one element a row
        places = [(e, int(np.ravel_multi_index(e.index, measures.shape)) - start) for e in elements]
        if here := [(element, place) for element, place in places if 0 <= place < size]:
            _explain_piece(steps, operands, here)
        start += size


def _explain_piece(steps: Sequence[Step], operands: Arrays, elements: Sequence[tuple[Element, int]]) -> None:
    output, used = steps[-1].name, {name for step in steps for name in step.arguments}
    narrow, wide = run(steps, operands, np.float32), run(steps, operands, np.float64)
    moves = list(_chains(steps, narrow, operands))
    lost = first_overflows(output, steps, narrow, wide)
    shape = wide[output].shape

    def at(values: Array, place: int) -> float:
        """Returns the element's value, or NaN if it depends on a whole row of them."""
        return float(np.broadcast_to(values, shape).flat[place]) if values.size <= math.prod(shape) else math.nan

    for element, place in elements:
        element.inputs = {name: at(wide[name], place) for name in operands if name in used}
        element.first_overflow = next((chain for chain, mask in lost.items() if mask.flat[place]), None)
        element.steps = [
            {
                "step": step.chain,
                "result": step.name,
                "fp32": at(narrow[step.name], place),
                "float64": at(wide[step.name], place),
                "moves_output_by": at(move, place),
            }
            for step, move in moves
        ]
