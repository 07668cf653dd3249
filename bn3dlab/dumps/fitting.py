"""Fits a user's tensors to an operator: their shapes and dtypes as people really save them."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bn3dlab.core.case import Array, Arrays, Case, Shape, dtype_name, is_float, numpy_dtype
from bn3dlab.core.errors import InputError, InputTypeError, StoreError
from bn3dlab.dumps import folders, formats, naming
from bn3dlab.dumps.formats import Entry
from bn3dlab.dumps.mapped import Mapped
from bn3dlab.operators.base import Operator, Spec

VERSION_KEY, VERSION = "bn3dlab_dump_version", 1  # in the dumps that `nn.capture` writes; a user's need none


@dataclass(frozen=True)
class Dump:
    case: Case
    inputs: Arrays
    outputs: Arrays  # those that the dump holds
    lacking: list[str]  # the others
    notes: list[str]
    source: str  # its path, or "tensors" for a mapping
    stored: dict[str, Any]  # the options, with the layout, that came from the dump and not from the caller
    is_capture: bool  # `nn.capture` wrote it, so it lacks outputs by design


def _is_bits(array: Array) -> bool:
    """numpy has no bf16, so it is saved as 16-bit integers or as two bytes of no type."""
    return array.itemsize == 2 and array.dtype.kind in "uiV" and dtype_name(array.dtype) is None


def _squeezed(shape: Shape) -> Shape:
    return tuple(axis for axis in shape if axis != 1)


def _entries(source: Any, mapped: Mapped) -> tuple[str, list[Entry]]:
    if isinstance(source, Mapping):
        given = [(str(name), value) for name, value in source.items() if value is not None]
        return "tensors", [Entry(name, name, partial(formats.as_array, name, value)) for name, value in given]
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise InputTypeError(f"tensors must be a path, or a mapping of names to tensors, not {source!r:.60}.")
    path = Path(os.path.expanduser(source))
    return str(path), folders.entries(path, mapped)


def _incomplete(operator: Operator, label: str, entries: list[Entry], missing: Iterable[str]) -> InputError:
    held = ", ".join(entry.name for entry in entries[:20]) or "no tensor"
    return InputError(f"{label} is incomplete: {operator.name} also needs {', '.join(missing)}. It holds {held}.")


def _stand_in(operator: Operator, entry: Entry, dtype: Any) -> Array:
    """Has the tensor's shape and the dtype that it stands for, and takes no memory."""
    if entry.raw:
        raise InputError(f"{entry.where} is raw bytes, so give the data's shape and dtype (--shape, --dtype).")
    array = entry.load()
    own = array.dtype.name
    if _is_bits(array) and own not in operator.dtypes:
        own = dtype_name(dtype) or "bf16"
    elif array.dtype.kind not in "fiub" and not is_float(array.dtype):
        raise InputTypeError(f"{entry.where} has dtype {array.dtype}; expected numbers.")
    return np.broadcast_to(np.zeros((), numpy_dtype(own)), array.shape)


def _case(operator: Operator, label: str, entries: list[Entry], shape: Any, dtype: Any, options: Any) -> Case:
    if shape is not None and dtype is not None:
        return operator.case(shape, dtype, **options)
    # A user's kernel tells its inputs' order only for a case, so those that come by position stay so.
    leading, by_name = operator.leading_inputs, [entry for entry in entries if entry.position is None]
    shown: dict[Any, Entry] = naming.find(by_name, "input", leading, leading)  # any may be updated in place
    shown = shown or naming.find(by_name, "input", leading, ())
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


def _fit(entry: Entry, array: Array, spec: Spec, case: Case, context: str, mapped: Mapped) -> Array:
    dtype, size, array = numpy_dtype(spec.dtype), math.prod(spec.shape), mapped.plain(array)
    if spec.trim:
        array = spec.trim(entry.where, array)
    if entry.raw:
        if array.size != spec.nbytes:
            cause = "is truncated or mis-sized" if array.size < spec.nbytes else "is mis-sized"
            raise InputError(
                f"{entry.where} {cause}: it has {array.size:,} bytes; {spec.dtype} {spec.shape} takes {spec.nbytes:,}."
            )
        return array.view(dtype).reshape(spec.shape)
    if is_float(dtype) and dtype.itemsize == 2 and _is_bits(array):
        array = array.view(dtype)
    if array.dtype != dtype:
        raise InputTypeError(f"{entry.where} has dtype {array.dtype}; expected {spec.dtype}{spec.remark}, {context}.")
    # The data's axes must agree one by one, or another layout would go unseen.
    loose = spec.shape != case.shape and _squeezed(array.shape) == _squeezed(spec.shape)
    if not (loose or array.shape in (spec.shape, (size,))):
        raise InputError(f"{entry.where} has shape {array.shape}; expected {spec.shape}, {context}.")
    return array.reshape(spec.shape)


def _stored_option(entry: Entry, kind: type) -> Any:
    array = entry.load()
    if array.size != 1 or entry.raw or array.dtype.kind not in ("US" if kind is str else "fiub"):
        raise InputError(
            f"{entry.where} must be one {'word' if kind is str else 'number'}, or be left out of the dump."
        )
    if kind is str:
        return array.astype(str).item()
    return float(str(array.flat[0])) if array.dtype.kind == "f" else array.item()  # fp32's 0.1 stands for 0.1


def _settings(operator: Operator, label: str, entries: list[Entry]) -> dict[str, Entry]:
    names = (VERSION_KEY, "layout", *operator.options)
    found = {name: naming.setting(entries, name, names) for name in names}
    if (entry := found[VERSION_KEY]) and (version := _stored_option(entry, float)) != VERSION:
        raise StoreError(f"{label} has format version {version:g}; this release reads {VERSION}. Upgrade bn3dlab.")
    return {name: entry for name, entry in found.items() if entry}


def read(operator: Operator, source: Any, shape: Any, dtype: Any, options: dict[str, Any], mapped: Mapped) -> Dump:
    """`options`, with the layout among them, take the place of any that the dump holds."""
    label, entries = _entries(source, mapped)
    settings = _settings(operator, label, entries)
    kinds = {"layout": str, **{name: option.kind for name, option in operator.options.items()}}
    stored = {
        name: _stored_option(settings[name], kind)
        for name, kind in kinds.items()
        if name in settings and options.get(name) is None
    }
    notes = [f"{name} is {value}, from the dump." for name, value in stored.items()]
    case = _case(operator, label, entries, shape, dtype, options | stored)

    inputs, outputs = operator.input_specs(case), operator.output_specs(case)
    given_inputs = naming.find(entries, "input", inputs, outputs)
    given_outputs = naming.find(entries, "output", outputs, inputs)
    if missing := [name for name, spec in inputs.items() if spec.nbytes and name not in given_inputs]:
        raise _incomplete(operator, label, entries, missing)

    def fitted(name: str, entry: Entry | None, spec: Spec) -> Array:
        if entry and spec.nbytes:
            return _fit(entry, entry.load(), spec, case, operator.shape_hint(case), mapped)
        if entry and entry.load().size > 1:
            chosen = ", ".join(f"{option} {value}" for option, value in case.options.items())
            notes.append(f"{name} is not read with these options: {chosen}.")
        return np.empty(spec.shape, numpy_dtype(spec.dtype))

    input_arrays = {name: fitted(name, given_inputs.get(name), spec) for name, spec in inputs.items()}
    output_arrays = {name: fitted(name, entry, outputs[name]) for name, entry in given_outputs.items()}
    output_arrays = {name: array for name, array in output_arrays.items() if array.size}  # an empty one proves nothing
    if not isinstance(source, Mapping):
        notes += [f"{name} is {given_outputs[name].where}." for name in output_arrays]

    used = [*settings.values(), *given_inputs.values(), *given_outputs.values()]
    others = [entry for entry in entries if entry not in used]
    if lacking := {name: spec for name, spec in outputs.items() if spec.nbytes and name not in output_arrays}:
        naming.refuse_unaccounted(others, lacking)
    naming.refuse_rivals(others, {name: (given_outputs[name], outputs[name]) for name in output_arrays}, inputs)
    if not output_arrays:
        notes.append(f"The dump holds no {', '.join(lacking)}, so the operator's own kernel was judged on its inputs.")
    elif lacking:
        notes.append(f"Not judged, since the dump lacks them: {', '.join(lacking)}.")
    if others:
        notes.append(f"Ignored in the dump: {', '.join(entry.name for entry in others[:20])}.")
    return Dump(case, input_arrays, output_arrays, list(lacking), notes, label, stored, VERSION_KEY in settings)
