"""Fits a user's tensors to an operator: their names, shapes and dtypes as people really save them."""

import itertools
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bn3dlab.core.case import Array, Arrays, Case, Shape, dtype_name, numpy_dtype, parse_shape, type_name
from bn3dlab.core.errors import InputError, InputTypeError, StoreError
from bn3dlab.operators.base import Operator, Spec
from bn3dlab.precision.dumps import formats
from bn3dlab.precision.dumps.formats import Entry
from bn3dlab.precision.dumps.mapped import Mapped

VERSION_KEY, VERSION = "bn3dlab_dump_version", 1  # in the dumps that `nn.capture` writes; a user's need none


@dataclass(frozen=True)
class Dump:
    case: Case
    inputs: Arrays
    outputs: Arrays  # those that the dump holds
    notes: list[str]


def _key(name: str) -> str:
    """diff_scale, DiffScale and input_diff_scale are one name."""
    return re.sub(r"[\s_-]", "", re.sub(r"^(in|out)put[_-]", "", name.strip().lower()))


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
    return str(path), formats.entries(path, mapped)


def _case(operator: Operator, loaded: Mapping[str, tuple[Entry, Array]], shape: Any, dtype: Any, options: Any) -> Case:
    """`loaded` holds the tensors that may show the case's shape and dtype."""
    if shape is not None and dtype is not None:
        return operator.case(shape, dtype, **options)
    stand_ins = {}
    for name, (entry, array) in loaded.items():
        if entry.raw:
            raise InputError(f"{entry.where} is raw bytes, so give the data's shape and dtype (--shape, --dtype).")
        own = dtype_name(dtype or "bf16") if _is_bits(array) and "uint16" not in operator.dtypes else None
        own = own or ("bf16" if array.dtype.kind == "V" and array.itemsize == 2 else type_name(array.dtype.name))
        if len(loaded) == 1 and array.size == 0:
            raise InputError(f"{entry.where} has an empty axis in its shape {array.shape}.")
        if len(loaded) == 1 and dtype is None and own not in operator.dtypes:
            raise InputTypeError(
                f"{entry.where} has dtype {array.dtype}; expected one of {', '.join(operator.dtypes)}."
            )
        if len(loaded) == 1 and len(array.shape if shape is None else parse_shape(shape)) not in operator.ranks:
            raise InputError(
                f"{entry.where} has the shape {array.shape}, which {operator.name} does not take. Give --shape."
            )
        stand_ins[name] = np.broadcast_to(
            np.zeros((), numpy_dtype(own) if own in operator.dtypes else array.dtype), array.shape
        )
    return operator.case_of(stand_ins, shape, dtype, **options)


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
    if dtype.itemsize == 2 and _is_bits(array):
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


def _resemblance(entry: Entry, name: str, spec: Spec, or_larger: bool) -> str:
    if _key(entry.name.partition(".")[0]) == _key(name):
        return "has the name of"
    size, needed = entry.load().size, spec.nbytes if entry.raw else math.prod(spec.shape)
    return "has the size of" if size == needed > 1 else "is large enough for" if or_larger and size > needed else ""


def _refuse_misnamed(others: list[Entry], wanted: dict[str, Spec], none_found: bool) -> None:
    """Else our kernel would be judged, and pass, in the place of an output that has another name or form."""
    largest = max(spec.nbytes for spec in wanted.values())
    for entry, (name, spec) in itertools.product(others, wanted.items()):
        try:
            likeness = _resemblance(entry, name, spec, none_found and spec.nbytes == largest)
        except InputError as error:
            likeness = f"cannot be read ({str(error).rstrip('.')}), and may be" if none_found else ""
        if likeness:
            raise InputError(
                f"{entry.where} {likeness} {name}, which the dump lacks. If it is your kernel's output, save it like "
                f"the inputs, under the operator's name for it ({', '.join(wanted)}); if not, take it out."
            )


def _named(entries: list[Entry], name: str, side: str | None = None) -> Entry | None:
    """`side` is "input" or "output" for a tensor that is updated in place, and so is in the dump twice."""
    matches = [entry for entry in entries if _key(entry.name) == _key(name)]
    if side:
        matches = [entry for entry in matches if entry.name.strip().lower().startswith("output") == (side == "output")]
    if len(matches) > 1:
        raise InputError(f"{name} is in the dump twice: as {matches[0].where} and as {matches[1].where}.")
    return matches[0] if matches else None


def read(operator: Operator, source: Any, shape: Any, dtype: Any, options: dict[str, Any], mapped: Mapped) -> Dump:
    """`options`, with the layout among them, take the place of any that the dump holds."""
    label, entries = _entries(source, mapped)
    others, notes = list(entries), list[str]()
    if entry := _named(entries, VERSION_KEY):
        others.remove(entry)
        if (version := _stored_option(entry, float)) != VERSION:
            raise StoreError(f"{label} has format version {version:g}; this release reads {VERSION}. Upgrade bn3dlab.")
    for name, kind in {"layout": str, **{name: option.kind for name, option in operator.options.items()}}.items():
        if entry := _named(entries, name):
            others.remove(entry)
            if options.get(name) is None:
                options = {**options, name: _stored_option(entry, kind)}
                notes.append(f"{name} is {options[name]}, from the dump.")

    def find(names: Iterable[str], side: str, in_place: Collection[str] = ()) -> dict[str, Entry]:
        pairs = ((name, _named(entries, name, side if name in in_place else None)) for name in names)
        return {name: entry for name, entry in pairs if entry}

    def require(needed: Iterable[str], found: Collection[str]) -> None:
        if missing := [name for name in needed if name not in found]:
            held = ", ".join(entry.name for entry in entries[:20]) or "no tensor"
            raise InputError(
                f"{label} is incomplete: {operator.name} also needs {', '.join(missing)}. It holds {held}."
            )

    leading = operator.leading_inputs
    found = find(leading, "input", leading)
    if len(leading) == 1:
        require(leading, found)
    case = _case(operator, {name: (entry, entry.load()) for name, entry in found.items()}, shape, dtype, options)
    inputs, outputs = operator.input_specs(case), operator.output_specs(case)
    in_place = inputs.keys() & outputs.keys()
    given_inputs, given_outputs = find(inputs, "input", in_place), find(outputs, "output", in_place)
    require([name for name, spec in inputs.items() if spec.nbytes], given_inputs)
    others = [entry for entry in others if entry not in (*given_inputs.values(), *given_outputs.values())]

    def fitted(name: str, entry: Entry | None, spec: Spec) -> Array:
        if entry and spec.nbytes:
            return _fit(entry, entry.load(), spec, case, operator.because(case), mapped)
        if entry and entry.load().size > 1:
            chosen = ", ".join(f"{option} {value}" for option, value in case.options.items())
            notes.append(f"{name} is not read with these options: {chosen}.")
        return np.empty(spec.shape, numpy_dtype(spec.dtype))

    input_arrays = {name: fitted(name, given_inputs.get(name), spec) for name, spec in inputs.items()}
    output_arrays = {name: fitted(name, entry, outputs[name]) for name, entry in given_outputs.items()}

    lacking = {name: spec for name, spec in outputs.items() if name not in given_outputs}
    if lacking:
        _refuse_misnamed(others, lacking, len(lacking) == len(outputs))
    if len(lacking) == len(outputs):
        notes.append(f"The dump holds no {', '.join(lacking)}, so the operator's own kernel was judged on its inputs.")
    elif lacking:
        notes.append(f"Not judged, since the dump lacks them: {', '.join(lacking)}.")
    if others:
        notes.append(f"Ignored in the dump: {', '.join(entry.name for entry in others[:20])}.")
    return Dump(case, input_arrays, output_arrays, notes)
