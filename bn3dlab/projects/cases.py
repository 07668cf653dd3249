"""The cases of an adopted project: a row of a case file, or one that is made from a shape after those rows."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from bn3dlab.cases import testcase_file
from bn3dlab.core.case import Case, Shape, parse_shape, shape_text
from bn3dlab.core.errors import BuildError, InputError, unknown
from bn3dlab.operators import testcases
from bn3dlab.operators.testcases import Slot, Testcase
from bn3dlab.projects import shaping
from bn3dlab.projects.binding import bind, described
from bn3dlab.projects.host import Host

OPTION = "testcase"
_DEFAULT_ELEMENTS = 1 << 20  # the default case is the largest that still takes a moment on the emulator


@dataclass(frozen=True)
class ProjectCase(Case):
    """Its one option holds the cells of its row, as JSON, so it stands without the file that it came from."""

    @property
    def testcase(self) -> Testcase:
        return _parsed(self.options[OPTION])

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), OPTION: json.loads(self.options[OPTION])}

    def __str__(self) -> str:
        return f"{self.operator} {shape_text(self.shape)} {self.dtype} {self.layout} {self.testcase.name}".strip()


@lru_cache(256)
def _parsed(text: str) -> Testcase:
    return testcases.parse(json.loads(text))


def case_for(operator: str, testcase: Testcase) -> ProjectCase:
    lead, options = testcase.lead, {OPTION: json.dumps(testcases.cells_of(testcase))}
    shape = lead.shape or (1,)
    return ProjectCase(operator, shape, lead.dtype, lead.format, options, len(shape) - 1, {}, ())


def files(folder: Path) -> list[Path]:
    """The other files there are for the aclnn, graph and framework paths."""
    found = sorted(folder.glob("tests/st/**/*.csv"))
    return [file for file in found if not any(word in file.name.lower() for word in ("aclnn", "geir", "e2e"))]


@lru_cache(16)
def _rows_of(file: Path, _changed: int) -> list[Testcase]:
    """They serve as examples here, so a faulty one is passed over. `--cases` names it."""
    try:
        return testcase_file.read(file, testcase_file.lines_of(file), lambda row: row)[0]
    except InputError:
        return []


def rows(folder: Path) -> list[Testcase]:
    return [row for file in files(folder) for row in _rows_of(file, file.stat().st_mtime_ns)]


def named(given: Any, known: Callable[[], Sequence[Testcase]]) -> Testcase:
    """By a row's name, or from its cells."""
    if isinstance(given, Mapping):
        return testcases.parse(
            {column: cell if isinstance(cell, str) else repr(cell) for column, cell in given.items()}
        )
    if isinstance(given, str) and given.startswith('{"'):
        with suppress(json.JSONDecodeError):
            return _parsed(given)
    by_name = {row.name: row for row in reversed(known())}
    if str(given).strip() not in by_name:
        message = str(unknown(OPTION, given, reversed(by_name)))
        raise InputError(message if len(message) < 500 else f"{message[:500]}...")
    return by_name[str(given).strip()]


def default(known: Sequence[Testcase]) -> Testcase:
    quick = [row for row in known if row.lead.elements > 0 and row.elements <= _DEFAULT_ELEMENTS]
    return max(quick, key=lambda row: row.elements) if quick else min(known, key=lambda row: row.elements)


def with_outputs(host: Host, testcase: Testcase, required: bool) -> Testcase:
    """The outputs' shapes from the project's infershape. Unless that is `required`, the guessed ones may stay."""
    definition = host.definition()
    guessed = testcase.outputs or shaping.bare(definition, testcase.lead.shape, testcase.lead.dtype).outputs or []
    binding = bind(definition, replace(testcase, outputs=[], in_place=()))
    values = binding.draw(0, binding.by_value)
    call = replace(binding.call(values), outputs=[[described(slot) for slot in slots] for slots in guessed])
    try:
        inferred = host.infer(call)
    except (BuildError, InputError) as error:
        if required:
            raise InputError(
                f"The outputs' shapes are not given, and the project's infershape fails: {error}"
            ) from None
        return testcase
    outputs: list[list[Slot]] = [
        [
            slot if min(found.shape, default=0) < 0 else replace(slot, shape=found.shape)
            for slot, found in zip(*pair, strict=False)
        ]
        for pair in zip(guessed, inferred, strict=False)
    ]
    return replace(testcase, outputs=outputs + guessed[len(outputs) :])


def like(
    host: Host,
    known: Sequence[Testcase],
    wanted: tuple[Any, str | None, str | None],
    attributes: Mapping[str, Any],
    shapes: Callable[[Shape], Mapping[str, Any]],
) -> Testcase:
    """The case with the `wanted` shape, dtype and format, of which any may be None. A row that has them is taken."""
    definition, (given, dtype, layout) = host.definition(), wanted
    shape = None if given is None else parse_shape(given)

    def unlike(row: Testcase) -> list[bool]:
        lead = row.lead
        same_rank = shape is None or len(lead.shape) == len(shape)
        return [
            layout not in (None, lead.format),
            shape not in (None, lead.shape),
            not same_rank,
            dtype not in (None, lead.dtype),
        ]

    if known:
        ranked = sorted(known, key=lambda row: (unlike(row), len(set(row.lead.shape)) < len(row.lead.shape)))
        model = ranked[0] if shape else default([row for row in ranked if unlike(row) == unlike(ranked[0])])
    elif shape:
        model = shaping.bare(definition, shape, dtype or shaping.dtype_in(definition.inputs[0], 0))
        ranked = [model]
    else:
        raise InputError(f"Give a shape (--shape): {definition.op_type} has no case file to take one from.")
    testcase = replace(model, attributes={**model.attributes, **attributes})
    fresh = shape and (not known or shape != model.lead.shape)
    if shape and fresh:
        names = [each.name for each in (*definition.inputs, *definition.outputs)]
        settled = shapes(shape)
        for name in settled.keys() - set(names):
            raise unknown("tensor in tensor_shapes:", name, names)
        own = {name: parse_shape(axes) for name, axes in settled.items()}
        testcase = shaping.reshaped([testcase, *ranked[1:]], shape, names, own)
    if dtype not in (None, testcase.lead.dtype):
        testcase = shaping.retyped(definition, testcase, str(dtype))
    if layout not in (None, testcase.lead.format):
        testcase = shaping.relaid(testcase, str(layout))
    changed = fresh or testcase.attributes != model.attributes
    if changed:
        testcase = replace(testcase, name="")
    return with_outputs(host, testcase, testcase.outputs is None) if changed or testcase.outputs is None else testcase
