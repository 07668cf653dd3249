"""Fits a user's tensors to an operator: their names, shapes and dtypes as people really save them."""

import itertools
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bn3dlab.api.dropout import refuse_unpacked
from bn3dlab.core.case import DTYPES, Array, Arrays, Case, Shape, dtype_name, parse_dtype, parse_shape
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


def _shape_and_dtype(entry: Entry, array: Array, shape: Any, dtype: Any) -> tuple[Shape, str]:
    if entry.raw:
        if shape is None or dtype is None:
            raise InputError(f"{entry.where} is raw bytes, so give the data's shape and dtype (--shape, --dtype).")
    elif array.size == 0:
        raise InputError(f"{entry.where} has an empty axis in its shape {array.shape}.")
    elif dtype is None:
        dtype = "bf16" if _is_bits(array) else dtype_name(array.dtype.name)
        if dtype is None:
            raise InputTypeError(f"{entry.where} has dtype {array.dtype}; expected one of {', '.join(DTYPES)}.")
    return array.shape if shape is None else parse_shape(shape), parse_dtype(dtype)


def _fit(entry: Entry, array: Array, spec: Spec, case: Case, context: str, mapped: Mapped) -> Array:
    dtype, size, array = np.dtype(DTYPES.get(spec.dtype, spec.dtype)), math.prod(spec.shape), mapped.plain(array)
    if spec.dtype == "uint8" and array.dtype == dtype and array.size >= size:  # packed bits may have spare bytes
        refuse_unpacked(entry.where, array.shape, case.shape)
        return array.reshape(-1)[:size]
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
        packed = ", eight elements a byte" * (spec.dtype == "uint8")
        raise InputTypeError(f"{entry.where} has dtype {array.dtype}; expected {spec.dtype}{packed}, {context}.")
    # The data's axes must agree one by one, or another layout would go unseen.
    loose = spec.shape != case.shape and _squeezed(array.shape) == _squeezed(spec.shape)
    if not (loose or array.shape in (spec.shape, (size,))):
        raise InputError(f"{entry.where} has shape {array.shape}; expected {spec.shape}, {context}.")
    return array.reshape(spec.shape)


def _stored_option(entry: Entry, is_number: bool) -> Any:
    array = entry.load()
    if array.size != 1 or entry.raw or array.dtype.kind not in ("fiu" if is_number else "US"):
        raise InputError(f"{entry.where} must be one {'number' if is_number else 'word'}, or be left out of the dump.")
    return float(str(array.flat[0])) if is_number else array.astype(str).item()  # fp32's 0.1 stands for 0.1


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


def read(operator: Operator, source: Any, shape: Any, dtype: Any, options: dict[str, Any], mapped: Mapped) -> Dump:
    """`options`, with the layout among them, take the place of any that the dump holds."""
    label, entries = _entries(source, mapped)
    names = {_key(name): name for name in (*operator.input_names, *operator.output_names, *operator.options, "layout")}
    found, others, notes = dict[str, Entry](), list[Entry](), list[str]()
    for entry in entries:
        if entry.name == VERSION_KEY:
            if (version := _stored_option(entry, True)) != VERSION:
                raise StoreError(
                    f"{label} has format version {version:g}; this release reads {VERSION}. Upgrade bn3dlab."
                )
        elif (name := names.get(_key(entry.name))) is None:
            others.append(entry)
        elif found.setdefault(name, entry) is not entry:
            raise InputError(f"{name} is in the dump twice: as {found[name].where} and as {entry.where}.")
    for name in ("layout", *operator.options):
        if name in found and options.get(name) is None:
            is_number = name != "layout" and not operator.options[name].choices
            options = {**options, name: _stored_option(found[name], is_number)}
            notes.append(f"{name} is {options[name]}, from the dump.")

    def require(needed: list[str]) -> None:
        if missing := [name for name in needed if name not in found]:
            held = ", ".join(entry.name for entry in entries[:20]) or "no tensor"
            raise InputError(
                f"{label} is incomplete: {operator.name} also needs {', '.join(missing)}. It holds {held}."
            )

    first = operator.input_names[0]
    require([first])
    arrays = {first: found[first].load()}
    shape, dtype = _shape_and_dtype(found[first], arrays[first], shape, dtype)
    if len(shape) not in operator.ranks:
        raise InputError(
            f"{found[first].where} has the shape {shape}, which {operator.name} does not take. Give --shape."
        )
    case = operator.case(shape, dtype, **options)
    inputs = dict(zip(operator.input_names, operator.inputs(case), strict=True))
    outputs = dict(zip(operator.output_names, operator.outputs(case), strict=True))
    require([name for name, spec in inputs.items() if spec.nbytes])
    context = f"since the data are {case.dtype} {case.shape}"
    if len(operator.layouts) > 1:
        context += f" in layout {case.layout} (see --layout)"
    for name, spec in (inputs | outputs).items():
        if name in found:
            loaded = arrays[name] if name in arrays else found[name].load()
            if spec.nbytes:
                arrays[name] = _fit(found[name], loaded, spec, case, context, mapped)
            elif loaded.size > 1:
                notes.append(
                    f"{name} is not read with these options: {', '.join(f'{k} {v}' for k, v in case.options.items())}."
                )
        if not spec.nbytes:
            arrays[name] = np.empty(spec.shape, spec.dtype)

    lacking = {name: spec for name, spec in outputs.items() if name not in found}
    if lacking:
        _refuse_misnamed(others, lacking, len(lacking) == len(outputs))
    if len(lacking) == len(outputs):
        notes.append(f"The dump holds no {', '.join(lacking)}, so our own kernel was judged on its inputs.")
    elif lacking:
        notes.append(f"Not judged, since the dump lacks them: {', '.join(lacking)}.")
    if others:
        notes.append(f"Ignored in the dump: {', '.join(entry.name for entry in others[:20])}.")
    return Dump(case, {n: arrays[n] for n in inputs}, {n: arrays[n] for n in outputs if n in arrays}, notes)
