"""Puts a question to a project's host program, in a process of its own. native/host/driver reads the other end."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from bn3dlab.core.errors import BuildError, CheckFailed, InputError, InputTypeError, unknown
from bn3dlab.emulator.chips import Chip
from bn3dlab.projects.host.host_build import FOLDER, Program
from bn3dlab.projects.host.host_declarations import ge_dtype, our_dtype
from bn3dlab.projects.host.records import Attribute, Call, OpDef, Parameter, TensorDesc

SECONDS = 10
_MOST_AXES = 25  # of gert::Shape
_ITEMS = {"int": np.int64, "float": np.float32, "bool": np.bool_}
_ABSENT = TensorDesc((), "undefined", "NULL")
# From CANN's platform files. The cores, UB and L2 come from the caller and chips.toml.
_FACTS = {"l1_size": 512 << 10, "l0_a_size": 64 << 10, "l0_b_size": 64 << 10, "ubblock_size": 32, "vec_calc_size": 128}
_CHIP_FACTS: dict[str, dict[str, object]] = {
    "ascend950": {"Short_SoC_version": "Ascend950", "l0_c_size": 256 << 10, "vector_reg_width": 256},
    "ascend910b": {"Short_SoC_version": "Ascend910B", "l0_c_size": 128 << 10},
}
_ENDINGS = {
    signal.SIGFPE: "divided an integer by zero",
    signal.SIGSEGV: "crashed on a bad address",
    signal.SIGBUS: "crashed on a bad address",
    signal.SIGABRT: "aborted",
    signal.SIGXFSZ: "printed without end",
}


class HostFault(CheckFailed):
    """The project's host code crashed or did not end."""


def word(content: str | bytes) -> str:
    return "x" + (content.encode() if isinstance(content, str) else content).hex()


def facts(chip: Chip, cores: int, ub_bytes: int) -> Iterator[object]:
    cubes = max(cores // 2, 1)  # both chips have two vector cores to a cube core
    known = {**_FACTS, **_CHIP_FACTS[chip.name], "NpuArch": chip.arch.removeprefix("dav-"), "l2_size": chip.l2_bytes}
    known |= {"vector_core_cnt": cores, "cube_core_cnt": cubes, "ai_core_cnt": cubes, "ub_size": ub_bytes}
    yield len(known)
    yield from (f"{key} {value}" for key, value in known.items())


@cache
def _names(table: str, prefix: str = "") -> list[str]:
    rows = (FOLDER / "include/cann/types.h").read_text().split(f"#define BN3DLAB_{table}")[1].split("//")[0]
    return [prefix + name for name in re.findall(r"X\((\w+)", rows)]


def _tensors(parameters: Sequence[Parameter], groups: Sequence[Sequence[TensorDesc]]) -> Iterator[object]:
    if len(groups) != len(parameters):
        names = ", ".join(parameter.name for parameter in parameters)
        raise InputError(f"Expected {len(parameters)} entries ({names}), not {len(groups)}.")
    for parameter, group in zip(parameters, groups, strict=True):
        if len(group) > 1 and parameter.kind != "dynamic":
            raise InputError(f"{parameter.name} takes one tensor, not {len(group)}.")
    yield from (len(groups), sum(map(len, groups)), *map(len, groups))
    for tensor in (tensor for group in groups for tensor in group):
        if ge_dtype(tensor.dtype) not in _names("DTYPES", "DT_"):
            raise unknown("dtype", tensor.dtype, map(our_dtype, _names("DTYPES", "DT_")))
        formats = tensor.format, tensor.origin_format or tensor.format
        if strangers := [name for name in formats if name not in _names("FORMATS")]:
            raise unknown("format", strangers[0], _names("FORMATS"))
        yield from map(word, (ge_dtype(tensor.dtype), *formats))
        for shape in (tensor.shape, tensor.shape if tensor.origin_shape is None else tensor.origin_shape):
            if len(shape) > _MOST_AXES:
                raise InputError(f"A shape may have {_MOST_AXES} axes, and {shape} has {len(shape)}.")
            yield from (len(shape), *map(int, shape))
        yield 0 if tensor.value is None else f"1 {word(tensor.value.tobytes())}"


def _numbers(kind: str, values: Sequence[Any]) -> str:
    if any(isinstance(value, str | list | tuple) or (kind != "float" and value != int(value)) for value in values):
        raise ValueError
    return word(np.array([float(value) if kind == "float" else int(value) for value in values], _ITEMS[kind]).tobytes())


def _attribute(attribute: Attribute, value: Any) -> str:
    kind, depth = attribute.type.rpartition("_")[2], attribute.type.count("list_")
    if value is None:
        if attribute.default is None and attribute.required:
            raise InputError(f"The attribute {attribute.name} is required.")
        value = attribute.default if attribute.default is not None else [] if depth else "" if kind == "str" else 0
    try:
        if depth == 0:
            return f"0 {word(value.encode()) if kind == 'str' else _numbers(kind, [value])}"
        if depth == 1:
            values = [value] if np.ndim(value) == 0 else value
            return f"1 {len(values)} {_numbers(kind, values)}"
        return f"2 {len(value)} " + " ".join(f"{len(row)} {_numbers(kind, row)}" for row in value)
    except (AttributeError, TypeError, ValueError, OverflowError):
        raise InputTypeError(f"The attribute {attribute.name} is of type {attribute.type}, not {value!r}.") from None


def node(definition: OpDef, call: Call) -> Iterator[object]:
    names = [attribute.name for attribute in definition.attributes]
    if strangers := [name for name in call.attributes if name not in names]:
        raise unknown("attribute", strangers[0], names)
    for parameter, group in zip(definition.inputs, call.inputs, strict=False):
        if parameter.kind == "required" and not group:
            raise InputError(f"The input {parameter.name} is required.")
    yield from _tensors(definition.inputs, call.inputs)
    # CANN leaves an absent input out of the numbering, but not an absent output.
    yield from _tensors(definition.outputs, [group or [_ABSENT] for group in call.outputs])
    yield len(names)
    yield from (_attribute(attribute, call.attributes.get(attribute.name)) for attribute in definition.attributes)


def _place(program: Program, frames: list[int]) -> str:
    """The innermost line of the project. A frame's address is just past its call."""
    if tool := shutil.which("addr2line"):
        # The first three are a blank, the handler and the signal's return; the next is the instruction itself.
        addresses = [f"{frame - (index != 3):x}" for index, frame in enumerate(frames) if frame > 0]
        done = subprocess.run([tool, "-e", program.path, *addresses], capture_output=True)
        for line in os.fsdecode(done.stdout).splitlines():
            file, _, number = line.partition(" (discriminator")[0].rpartition(":")
            if os.path.normpath(file) in map(str, program.sources):
                return f" at {os.path.normpath(file)}:{number}"
    return ""


def ask(program: Program, what: str, words: Sequence[object]) -> dict[str, Any]:
    """`what` names the code for a message. The answer gains what the code printed."""
    with tempfile.TemporaryFile() as output:
        try:
            done = subprocess.run(
                [program.path],
                input=" ".join(map(str, words)).encode(),
                stdout=subprocess.PIPE,
                stderr=output,
                cwd=tempfile.gettempdir(),
                env={**os.environ, "BN3DLAB_HOST_SECONDS": str(SECONDS)},
                timeout=2 * SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise HostFault(f"{what} did not end in {SECONDS} s.") from None
        except OSError as error:
            raise BuildError(f"Cannot start {program.path}: {error}. Is BN3DLAB_CACHE on a noexec mount?") from None
        output.seek(max(output.seek(0, os.SEEK_END) - 600, 0))
        printed = output.read().decode(errors="replace").strip()
    said = f" It printed: {printed}" if printed else ""
    try:
        answer: dict[str, Any] = json.loads(done.stdout.decode(errors="replace"))
    except ValueError:
        raise HostFault(f"{what} ended its process, with status {done.returncode}.{said}") from None
    if "signal" not in answer:
        return {**answer, "printed": printed}
    place = _place(program, answer["frames"])
    if answer["signal"] == 0:
        names = "; ".join(program.undefined)
        lacking = f"{what} calls a function{place} that no file defines. The undefined ones are: {names}."
        raise BuildError("\n".join([lacking, *program.failures]))
    if answer["signal"] == signal.SIGALRM:
        raise HostFault(f"{what} did not end in {SECONDS} s, and was stopped{place}.")
    raise HostFault(f"{what} {_ENDINGS.get(answer['signal'], 'crashed')}{place}.{said}")
