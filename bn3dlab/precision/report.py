"""What `check` returns: the verdict, and what an engineer needs to act on it."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from bn3dlab.core import text
from bn3dlab.core.errors import HazardError
from bn3dlab.operators import Operator
from bn3dlab.precision.comparison import CLASSES
from bn3dlab.precision.measures import Element, Measures
from bn3dlab.precision.origins import Origin
from bn3dlab.precision.verdict import TITLES, Verdict

NO_STEP = "No step is to blame: rounding cannot explain this error."
_SHOWN_RUNS = 8
# The notes that only say what was judged, and how. Any other may be a doubt, and so keeps a line of its own.
_ROUTINE = re.compile(
    r"Only this case|Ran on the emulator|The golden is|Tiling keys run.*none that is known|\w+ is (?!not )"
)
_APART = {
    "repaired": "repaired",
    "underflow": "excused for an underflow",
    "overflow": "lost to an overflow that is not repaired",
    "ill_conditioned": "ill-conditioned, so any class is right",
}


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.3g}" if isinstance(value, float) else f"{value:,}" if type(value) is int else str(value)


def _table(rows: Sequence[Sequence[Any]]) -> Iterator[str]:
    return (f"    {line}" for line in text.table([[_cell(cell) for cell in row] for row in rows]))


def _pairs(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {_cell(value)}" for name, value in values.items() if name != "passed")


def _bound(m: Measures) -> str:
    if not m.held_to:
        return f"limit {m.limit_units:g}"
    why = "; its golden rounds alike" if m.is_explained else "; rounding cannot explain it"
    return f"by {m.held_to}{why if m.unexplained else ''}"


def setting(options: Mapping[str, Any], chip: str | None) -> str:
    """Returns the words that follow a case's name in a verdict."""
    return "".join([*(f" {name}={value!r:.80}" for name, value in options.items()), f" for {chip}" if chip else ""])


@dataclass(frozen=True, repr=False)
class Report(Verdict):
    """A verdict with its measures and diagnosis. `backend` is "dump" when the outputs were the user's own."""

    outputs: Mapping[str, Measures]
    steps: Mapping[str, Sequence[Origin]] = field(default_factory=dict)  # by output
    diagnosis: Mapping[str, str] = field(default_factory=dict)  # the known mistakes that match, with descriptions
    notes: Sequence[str] = ()
    operator: Operator | None = None
    findings: Sequence[Any] = ()  # the emulator's
    judged: str = ""  # whose output it was
    asked: Mapping[str, Any] = field(default_factory=dict)  # the keywords that `check` was given, but for `tensors`
    warnings: Sequence[Any] = ()  # of what harms no result, or only the vendor's compiler would refuse
    stray_writes: bool = False  # the kernel may have written outside its tensors

    @property
    def options(self) -> dict[str, Any]:
        return self.operator.options_of(self.case) if self.operator else dict(self.case.options)

    @property
    def unproven(self) -> str:
        """Says why the reference is no golden, if it is none."""
        return self.operator.unproven if self.operator else ""

    @property
    def headline(self) -> str:
        shown = {word.partition("=")[0] for word in str(self.case).split()[4:]}  # after its shape, dtype and layout
        options = {name: value for name, value in self.options.items() if not shown & {name, str(value)}}
        start = f"{self.judged + ': ' if self.judged else ''}{self.case}{setting(options, self.chip)} on {self.backend}"
        if not self.passed:
            return f"{start}: FAILED. {self.reason}"
        if self.unproven:
            return f"{start}: not judged, for want of a golden"
        worst = ", ".join(f"{name} {m.max_units:.2f} units ({_bound(m)})" for name, m in self.outputs.items())
        return f"{start}: passed, largest error: {worst or 'none, as no output has an element'}"

    @property
    def vendor(self) -> dict[str, bool]:
        """Says whether every output passes each of the vendor's standards. They do not decide `passed`."""
        if self.unproven:
            return {}
        verdicts = [measures.standards.verdicts() for measures in self.outputs.values() if measures.standards]
        shared = [name for name in TITLES if verdicts and all(name in each for each in verdicts)]
        return {standard: all(each[standard]["passed"] for each in verdicts) for standard in shared}

    @property
    def conclusion(self) -> str:
        """Says whether to look for a bug."""
        if self.findings and not self.outputs:
            is_cut = any(finding.kind in ("crash", "timeout", "memory", "tiling") for finding in self.findings)
            return "The kernel did not finish, so no value was judged." if is_cut else "No value was judged."
        said = ["Fix what the kernel does first: its values prove nothing until then."] if self.side_effects else []
        if self.unproven:
            return " ".join([*said, "With no golden, nothing shows whether the values are right."])
        outputs = self.outputs.values()
        is_rounding = not any(m.unexplained or m.wrong_class or m.wrong_bits or m.bias.mode for m in outputs)
        if is_rounding and not (said or self.passed):
            return "The errors are rounding: the tolerance asks for more than fp32 arithmetic gives on these inputs."
        if self.diagnosis:
            # Known mistakes are alternatives. Kinds of wrong values each hold for their own elements.
            joint = "; " if any(m.wrong_values for m in outputs) else "; or "
            said.append(f"This matches: {joint.join(f'{name} ({why})' for name, why in self.diagnosis.items())}.")
        if said:
            return " ".join(said)
        if not self.passed:
            return "No known mistake matches. Conditioning does not explain it: the unit already allows for that."
        if not is_rounding and all(m.is_explained for m in outputs):
            return "No sign of a bug: the project's golden rounds to 16 bits on the way, and has these errors too."
        if not is_rounding:
            beyond = "; ".join(
                f"{m.unexplained:,} of {m.elements:,} elements of {name}, up to {m.max_units:.3g} units at "
                f"{m.worst_index}, where it explains {m.limit_units:g}"
                for name, m in self.outputs.items()
                if not m.is_explained
            )
            return (
                f"It meets the tolerance, but fp32 rounding cannot explain the error in {beyond}. Unless the kernel "
                "approximates or works in 16 bits on purpose, look for a bug."
            )
        if all(self.vendor.values()):
            return "No sign of a bug: any error is rounding."
        name, measures = max(self.outputs.items(), key=lambda pair: pair[1].max_relative)
        apart = any(
            m.standards.mismatches or m.standards.cross_mismatches or m.underflow
            for m in self.outputs.values()
            if m.standards
        )
        if apart or not (e := measures.worst_relative):
            return "No sign of a bug. The vendor's standards also judge the elements that are counted apart here."
        return (
            f"No sign of a bug: what the vendor's standards reject is rounding. The largest relative error, "
            f"{e.relative:.2g} at {name}{list(e.index)}, is {e.units:.2f} units where the condition number is "
            f"{e.condition:.2g}."
        )

    def require_no_hazard(self) -> None:
        """Raises HazardError, with this report, if the kernel ran to its end and the emulator has findings."""
        if self.findings and self.outputs:
            error = HazardError(self.side_effects[0])
            error.findings, error.report = list(self.findings), self
            raise error

    def to_dict(self) -> dict[str, Any]:
        outputs = {name: measures.to_dict() for name, measures in self.outputs.items()}
        for name, output in outputs.items():
            output["steps"] = [asdict(origin) for origin in self.steps.get(name, ())]
            if self.unproven:
                output["vendor"] = {}
        diagnosis = [{"mistake": name, "description": why} for name, why in self.diagnosis.items()]
        return self.case.to_dict() | {
            "backend": self.backend,
            "chip": self.chip,
            "options": self.options,
            "passed": self.passed,
            "reason": self.reason,
            "outputs": outputs,
            "judged": self.judged,
            "vendor": self.vendor,
            "diagnosis": diagnosis,
            "conclusion": self.conclusion,
            "notes": self.notes,
            "findings": [asdict(finding) for finding in self.findings],
            "warnings": [asdict(warning) for warning in self.warnings],
        }

    def diagnosis_lines(self) -> list[str]:
        """Returns the headline, and where the values are wrong."""
        lines = [self.headline]
        for name, m in self.outputs.items():
            if m.pattern:
                lines.append(f"{name}: {' '.join([*m.pattern, m.tiling.get('description', '')]).strip()}")
            if m.faults() and m.worst and (e := m.worst[0]).status != "within the limit":
                lines.append(f"{name}{list(e.index)} is {e.actual:.9g}, where the reference is {e.expected:.9g}.")
        for name, m in self.outputs.items():
            if m.underflow:
                share = f"{m.underflow:,} of {m.elements:,} elements"
                lines.append(f"{name}: {share} miss float64 by no more than an underflow explains.")
        return lines

    def __repr__(self) -> str:
        """A pass is two lines, and one more for each warning or doubt."""
        if not self.passed or self.unproven:
            return "\n".join(self._overview())
        rest = [*self.diagnosis_lines()[1:], *self.notes, *map(str, self.warnings)]
        return self._brief([self.conclusion.partition(" The largest relative error")[0]], rest)

    def _brief(self, grounds: Sequence[str], rest: Sequence[str]) -> str:
        second = " ".join([*grounds, *filter(_ROUTINE.match, rest)])
        return "\n".join([self.headline, second, *(line for line in rest if not _ROUTINE.match(line))])

    def _overview(self) -> list[str]:
        lines = [*self.diagnosis_lines(), *self.notes, *map(str, self.warnings)]
        if vendor := [f"{TITLES[name]} {'passed' if ok else 'failed'}" for name, ok in self.vendor.items()]:
            lines.append(f"The vendor's standards: {', '.join(vendor)}.")
        return [*lines, self.conclusion]

    def details(self) -> str:
        """Returns the whole report."""
        return "\n".join([*self._overview(), *(line for name in self.outputs for line in self._output(name))])

    def _output(self, name: str) -> Iterator[str]:
        m = self.outputs[name]
        yield (
            f"\n{name}: {m.elements:,} elements; at most {m.max_units:.3g} units, {m.max_ulp:.3g} ULP, "
            f"{m.max_absolute:.3g} absolute, {m.max_relative:.3g} relative"
        )
        if m.wrong_runs:
            shown = ", ".join(map(str, m.wrong_runs[:_SHOWN_RUNS]))
            more = f" and {m.wrong_runs_total - _SHOWN_RUNS:,} more" if m.wrong_runs_total > _SHOWN_RUNS else ""
            yield f"  Wrong runs, as [start, length]: {shown}{more}"
        for kind, description in m.wrong_values.items():
            yield f"  The values: {kind} ({description})"
        if apart := [f"{getattr(m, key):,} {label}" for key, label in _APART.items() if getattr(m, key)]:
            yield f"  Counted apart: {'; '.join(apart)}"
        if m.first_overflows:
            yield f"  The first step to overflow: {'; '.join(f'{s} in {n:,}' for s, n in m.first_overflows.items())}"
        if m.confusion[0, 0] < m.elements:
            yield "  Classes, the reference's down and the output's across"
            rows = [[name, *row] for name, row in zip(CLASSES, m.confusion.tolist(), strict=True)]
            yield from _table([["", *CLASSES], *rows])
        if m.standards and not self.unproven:
            yield "  The vendor's standards"
            verdicts = m.standards.verdicts().items()
            yield from _table([[TITLES[key], "passed" if v["passed"] else "failed", _pairs(v)] for key, v in verdicts])
        if self.steps.get(name) and not m.only_fp32_overflows:
            yield f"  {NO_STEP}"
        elif origins := self.steps.get(name):
            yield "  The steps in plain fp32"
            rows = [[o.step, o.result, o.max_ulp, f"{o.share:.0%}", o.meaning] for o in origins]
            yield from _table([["step", "result", "largest error in fp32 ULP", "share of the final error", ""], *rows])
        if m.worst:
            yield "  The worst elements"
            rows = [
                [e.index, e.channel, f"{e.actual:.8g}", f"{e.expected:.8g}", e.units, e.ulp, e.condition, e.status]
                for e in m.worst
            ]
            yield from _table([["index", "channel", "actual", "reference", "units", "ULP", "condition", ""], *rows])
            yield from _element(m.worst[0])


def _element(element: Element) -> Iterator[str]:
    if not element.steps:
        return
    yield f"  At {element.index}: " + ", ".join(f"{name} = {value:.8g}" for name, value in element.inputs.items())
    rows = []
    for step in element.steps:
        move = step["moves_output_by"]
        effect = "overflows first" if step["step"] == element.first_overflow else move if math.isfinite(move) else ""
        rows.append([step["step"], step["result"], f"{step['fp32']:.8g}", f"{step['float64']:.8g}", effect])
    yield from _table([["step", "result", "plain fp32", "float64", "moves the output by"], *rows])
