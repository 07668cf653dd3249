"""Reads a dump for an operator: which entry is which tensor, in the shapes and dtypes that people really save."""

import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bn3dlab.core.case import (
    NARROW_DTYPES,
    Array,
    Arrays,
    Case,
    dtype_name,
    is_float,
    is_narrow,
    numpy_dtype,
    type_name,
)
from bn3dlab.core.errors import InputError, InputTypeError
from bn3dlab.core.files import check_version
from bn3dlab.core.narrow import unpacked
from bn3dlab.dumps import formats
from bn3dlab.dumps.formats import Entry, is_reference
from bn3dlab.operators.base import Operator, Spec
from bn3dlab.own_kernel.golden import GoldenOperator

VERSION_KEY, VERSION = "bn3dlab_dump_version", 1  # in the dumps that `nn.capture` writes; a user's need none
_RESULT = re.compile(r"(?<![a-z])(out(put)?s?|results?|actual|npu)[\d_]*(\.|$)")
_OTHER_SPELLING = {"eps": "epsilon", "epsilon": "eps"}


@dataclass(frozen=True)
class Dump:
    case: Case
    inputs: Arrays
    outputs: Arrays  # those that the dump holds
    lacking: list[str]  # the others
    notes: list[str]
    source: str  # its path, or "tensors" for a mapping
    is_capture: bool  # `nn.capture` wrote it, so it lacks outputs by design


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def _key(name: str) -> str:
    """Returns the form in which diff_scale, DiffScale and input_diff_scale are one name."""
    return _bare(re.sub(r"^(in|out)put[_-]", "", name.strip().lower()))


def _side(entry: Entry, name: str) -> str | None:
    prefix = re.match(r"(input|output)[_-]", entry.name.strip().lower())
    return prefix[1] if prefix and _bare(entry.name) != _bare(name) else entry.side


def _only(name: str, matches: list[Entry]) -> Entry | None:
    if len(matches) > 1:
        raise InputError(f"{name} is in the dump twice: as {matches[0].where} and as {matches[1].where}.")
    return matches[0] if matches else None


def _nearest(matches: list[Entry]) -> list[Entry]:
    return [entry for entry in matches if not entry.aside] or matches


def _named(entries: list[Entry], name: str, names: Collection[str] = ()) -> list[Entry]:
    """Returns the entries called `name`. An operator's `names` may be as close as input_scale and output_scale."""
    rivals = [other for other in names if other != name and _key(other) == _key(name)]
    spellings = (name, f"input_{name}", f"output_{name}")
    return [
        entry
        for entry in entries
        if (_key(entry.name) == _key(name) and not rivals) or (entry.name in spellings and entry.name not in rivals)
    ]


def _find(entries: list[Entry], side: str, names: Collection[str], opposite: Collection[str]) -> dict[str, Entry]:
    """Returns the entries of the inputs or of the outputs. A name that is on both sides is updated in place."""
    found = {}
    for position, name in enumerate(names):
        matches = _named(entries, name, [*names, *opposite])
        if name in opposite:
            matches = [entry for entry in matches if (_side(entry, name) or "input") == side]
        matches += [entry for entry in entries if (entry.side, entry.position) == (side, position)]
        # Of two outputs, the one that we passed over might be the wrong one.
        if entry := _only(name, _nearest(matches) if side == "input" else matches):
            found[name] = entry
    return found


def _has_size(entry: Entry, spec: Spec) -> bool:
    try:
        return entry.load().size == (spec.nbytes if entry.raw else math.prod(spec.shape))
    except InputError:
        return entry.nbytes == spec.nbytes


def _refuse_strays(others: list[Entry], lacking: list[str]) -> None:
    """Refuses an entry that may be a missing output: the dump could pass while a wrong result lies in it."""
    for entry in sorted(others, key=lambda entry: is_reference(entry.name)):
        try:
            is_stray = _is_named_as(entry, lacking) if entry.text else entry.load().ndim > 0
            what = "is a tensor that nothing accounts for"
        except InputError as error:
            is_stray, what = True, f"cannot be read ({str(error).rstrip('.')})"
        if is_stray:
            raise InputError(
                f"{entry.where} {what}, and may be {' or '.join(lacking)}, which the dump lacks. If it is your "
                "kernel's output, save it like the inputs, under that name; if not, take it out."
            )


def _is_named_as(entry: Entry, outputs: Iterable[str]) -> bool:
    """Tells whether an entry's name is like a result's, or has an output's in it, as y_npu does."""
    own = entry.name.rpartition("/")[2].lower()
    words = "|".join(re.escape(name.lower()) for name in outputs)
    return bool(_RESULT.search(own) or re.search(rf"(?<![a-z])({words})(?![a-z])", own))


def _refuse_rivals(others: list[Entry], found: Mapping[str, tuple[Entry, Spec]], inputs: Collection[str]) -> None:
    """Refuses a second candidate for an output: the one with its name may be a reference, and this the kernel's."""
    only_read = {_key(name) for name in inputs} - {_key(name) for name in found}
    for entry in others:
        own = entry.name.rpartition("/")[2].lower()
        if entry.harmless or entry.side == "input" or is_reference(entry.name) or _key(own) in only_read:
            continue
        for name, (chosen, spec) in found.items():
            named = _is_named_as(entry, [name])
            if named or (not entry.text and _has_size(entry, spec)):
                raise InputError(
                    f"{entry.where} may be {name}, by its {'name' if named else 'size'}, and so may {chosen.where}. "
                    f"Keep your kernel's output as {name}; take the other out, or call it golden_{name}."
                )


def _is_bits(array: Array) -> bool:
    """Tells whether an array may be bf16, which numpy saves as 16-bit integers or as two bytes of no type."""
    return array.itemsize == 2 and array.dtype.kind in "uiV" and dtype_name(array.dtype) is None


def _entries(source: Any) -> tuple[str, list[Entry]]:
    if isinstance(source, Mapping):
        given = [(str(name), value) for name, value in source.items() if value is not None]
        return "tensors", [Entry(name, name, partial(formats.as_array, name, value)) for name, value in given]
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise InputTypeError(f"tensors must be a path, or a mapping of names to tensors, not {source!r:.60}.")
    path = Path(os.path.expanduser(source))
    return str(path), formats.entries(path)


def _incomplete(operator: Operator, label: str, entries: list[Entry], missing: Iterable[str]) -> InputError:
    held = ", ".join(entry.name for entry in entries[:20]) or "no tensor"
    return InputError(f"{label} is incomplete: {operator.name} also needs {', '.join(missing)}. It holds {held}.")


def _stand_in(operator: Operator, entry: Entry, dtype: Any) -> Array:
    """Returns an array that takes no memory, with the tensor's shape and the dtype that it stands for."""
    if entry.raw:
        raise InputError(f"{entry.where} is raw bytes, so give the data's shape and dtype (--shape, --dtype).")
    array = entry.load()
    own = type_name(array.dtype)
    if _is_bits(array) and own not in operator.dtypes:
        own = dtype_name(dtype) or "bf16"
    elif type_name(dtype) in NARROW_DTYPES and array.dtype.name == "void8":
        own = type_name(dtype)
    elif array.dtype.kind not in "fiub" and not (is_float(array.dtype) or is_narrow(array.dtype)):
        raise InputTypeError(f"{entry.where} has dtype {array.dtype}; expected numbers.")
    # A project's host code may read the values.
    return array if array.dtype == numpy_dtype(own) else np.broadcast_to(np.zeros((), numpy_dtype(own)), array.shape)


def _case(operator: Operator, label: str, entries: list[Entry], shape: Any, dtype: Any, options: Any) -> Case:
    if shape is not None and dtype is not None:
        case = operator.case(shape, dtype, **options)
        if "testcase" not in operator.options or options.get("testcase"):
            return case
        # A project's case of that shape has a row's attributes and optional inputs, and the dump has its own.
        names = operator.leading_inputs
        held = _find(entries, "input", names, operator.output_names)
        first = np.broadcast_to(np.zeros((), case.numpy_dtype), case.shape)
        given: dict[Any, Array] = {n: first for n, name in enumerate(names) if name in held or n == 0}
        more = {name: held[name] for name in held.keys() - operator.input_specs(case) if not held[name].raw}
        given |= {name: _stand_in(operator, entry, dtype) for name, entry in more.items()}
        return operator.case_of(given, shape, dtype, **options)
    # A user's kernel tells its inputs' order only for a case, so those that come by position stay so.
    leading = operator.leading_inputs
    by_name = [entry for entry in entries if entry.position is None]
    shown: dict[Any, Entry] = _find(by_name, "input", leading, leading)  # any may be updated in place
    shown = shown or _find(by_name, "input", leading, ())
    shown |= {e.position: e for e in entries if e.side == "input" and e.position in range(len(leading))}
    if not shown and shape is None:
        raise _incomplete(operator, label, entries, leading)
    if not shown:
        return operator.case(shape, dtype, **options)
    stand_ins = {key: _stand_in(operator, entry, dtype) for key, entry in shown.items()}
    operator.settings(dtype, **options)  # a bad keyword is not the dump's fault
    try:
        return operator.case_of(stand_ins, shape, dtype, **options)
    except InputError as error:
        where = next(iter(shown.values())).where if len(shown) == 1 else label
        hint = " If the dump does not show the data's shape and dtype, give them (--shape, --dtype)."
        raise type(error)(f"{where}: {error}{hint}") from None


def _fit(entry: Entry, spec: Spec, case: Case, context: str) -> Array:
    """Returns the entry's array in the shape and dtype of `spec`."""
    dtype = numpy_dtype(spec.dtype)
    array = formats.plain(entry.load())
    if spec.trim:
        array = spec.trim(entry.where, array)
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    if is_narrow(dtype) and (array.dtype.name in ("uint8", "int8", "void8") or type_name(array.dtype) == spec.dtype):
        # Files have no such dtype, so they hold its bits. Those of a 4-bit tensor may be two to a byte.
        is_packed = spec.nibbles and array.size == spec.nbytes and (entry.raw or not is_narrow(array.dtype))
        if is_packed:
            return unpacked(array, spec.nibbles).view(dtype).reshape(spec.shape)
        array = (array.view(np.uint8) & 15 if spec.nibbles else array).view(dtype)
    if entry.raw:
        formats.require_size(entry.where, array.size, (spec.nbytes,) if spec.nibbles else spec.shape, dtype)
        return array.view(dtype).reshape(spec.shape)
    if is_float(dtype) and dtype.itemsize == 2 and _is_bits(array):
        array = array.view(dtype)
    if array.dtype != dtype:
        raise InputTypeError(f"{entry.where} has dtype {array.dtype}; expected {spec.dtype}{spec.remark}, {context}.")
    # The data's axes must agree one by one, or another layout would go unseen.
    loose = spec.shape != case.shape and array.squeeze().shape == tuple(axis for axis in spec.shape if axis != 1)
    if not (loose or array.shape in (spec.shape, (math.prod(spec.shape),))):
        raise InputError(f"{entry.where} has shape {array.shape}; expected {spec.shape}, {context}.")
    return array.reshape(spec.shape)


def _stored_option(entry: Entry, kind: type) -> Any:
    array = entry.load()
    if array.size != 1 or entry.raw or array.dtype.kind not in ("US" if kind is str else "fiub"):
        raise InputError(f"{entry.where} must be one {'word' if kind is str else 'number'}, or be left out.")
    if kind is str:
        return array.astype(str).item()
    return float(str(array.flat[0])) if array.dtype.kind == "f" else array.item()  # fp32's 0.1 stands for 0.1


def _settings(operator: Operator, label: str, entries: list[Entry]) -> dict[str, Entry]:
    names = (VERSION_KEY, "layout", *operator.options)
    found = {}
    for name in names:
        other = _OTHER_SPELLING.get(name, name)
        matches = _named(entries, name) + ([] if other in names else _named(entries, other))
        if entry := _only(name, _nearest(matches)):
            found[name] = entry
    if VERSION_KEY in found:
        check_version(label, _stored_option(found[VERSION_KEY], int), VERSION)
    return found


def read(operator: Operator, source: Any, shape: Any, dtype: Any, options: dict[str, Any]) -> Dump:
    """Returns the dump at a path or in a mapping. `options`, with the layout, override any that it holds."""
    label, entries = _entries(source)
    settings = _settings(operator, label, entries)
    kinds = {"layout": str, **{name: option.kind for name, option in operator.options.items()}}
    stored = {
        name: _stored_option(settings[name], kind)
        for name, kind in kinds.items()
        if name in settings and options.get(name) is None
    }
    notes = [f"{name} is {value}, from the dump." for name, value in stored.items()]
    case = _case(operator, label, entries, shape, dtype, options | stored)
    for name, value in operator.options_of(case).items():
        for entry in _named(entries, name) if isinstance(value, list | tuple) else ():
            if entry.load().ravel().tolist() != np.ravel(value).tolist():
                raise InputError(
                    f"{entry.where} differs from {name}, {value}, and a list is not read from a dump. Put it in "
                    "op.py's `attributes`, or name a row that has it (--testcase)."
                )

    inputs, outputs = operator.input_specs(case), operator.output_specs(case)
    given_inputs = _find(entries, "input", inputs, outputs)
    given_outputs = _find(entries, "output", outputs, inputs)
    if missing := [name for name, spec in inputs.items() if spec.nbytes and name not in given_inputs]:
        raise _incomplete(operator, label, entries, missing)

    def fitted(name: str, entry: Entry | None, spec: Spec) -> Array:
        if entry and spec.nbytes:
            return _fit(entry, spec, case, operator.shape_hint(case))
        if entry and entry.load().size > 1:
            chosen = ", ".join(f"{option} {value}" for option, value in case.options.items())
            notes.append(f"{name} is not read with these options: {chosen}.")
        return np.empty(spec.shape, numpy_dtype(spec.dtype))

    input_arrays = {name: fitted(name, given_inputs.get(name), spec) for name, spec in inputs.items()}
    output_arrays = {name: fitted(name, entry, outputs[name]) for name, entry in given_outputs.items()}
    unwritten = operator.unwritten if isinstance(operator, GoldenOperator) else ()
    # An empty or unwritten output proves nothing.
    output_arrays = {name: array for name, array in output_arrays.items() if array.size and name not in unwritten}
    if not isinstance(source, Mapping):
        notes += [f"{name} is {given_outputs[name].where}." for name in output_arrays]

    used = [*settings.values(), *given_inputs.values(), *given_outputs.values()]
    others = [entry for entry in entries if entry not in used]
    wanted = [name for name, spec in outputs.items() if spec.nbytes and name not in unwritten]
    if lacking := [name for name in wanted if name not in output_arrays]:
        _refuse_strays(others, lacking)
    _refuse_rivals(others, {name: (given_outputs[name], outputs[name]) for name in output_arrays}, inputs)
    if not output_arrays:
        notes.append(f"The dump holds no {', '.join(lacking)}, so the operator's own kernel was judged on its inputs.")
    elif lacking:
        notes.append(f"Not judged, since the dump lacks them: {', '.join(lacking)}.")
    if others:
        notes.append(f"Ignored in the dump: {', '.join(entry.name for entry in others[:20])}.")
    return Dump(case, input_arrays, output_arrays, lacking, notes, label, VERSION_KEY in settings)
