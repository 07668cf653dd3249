"""Reads what a definition's `launch` returns, and holds it against the source."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bn3dlab.core.errors import DefinitionError, Infeasible, InputError, unknown, whole_number
from bn3dlab.operators.knobs import IDENTIFIER
from bn3dlab.own_kernel.arguments import WORKSPACE, Call, Struct
from bn3dlab.own_kernel.declarations import Declarations, Entry, declared_name

_KEYS = ("blocks", "arguments", "entry", "workspace", "tiling_key", "defines", "struct")
_ENTRY = re.compile(r"((?:\w+::)*(\w+))\s*(?:<([\w\s:,<>.+*-]*)>)?")
_RAW_ADDRESS = re.compile(r"\b(GM_ADDR|uint8_t|char|void)\b")
MOST_BLOCKS = 65535
SYSTEM_WORKSPACE_BYTES = 16 << 20  # which GetUserWorkspace skips


@dataclass(frozen=True)
class Plan:
    calls: list[Call]
    defines: dict[str, str]
    workspace_bytes: int


def macro_text(value: Any) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def read(given: Any, entry: str | None, source: Declarations, macros: Mapping[str, str]) -> Plan:
    """`macros` has the knobs in capitals, DTYPE, and DTYPE_<TENSOR> for each tensor."""
    launches = list(given) if isinstance(given, list | tuple) else [given]
    if not launches or not all(isinstance(launch, Mapping) for launch in launches):
        raise DefinitionError(f"launch must return a dict with blocks and arguments, or a list of them: {given!r:.80}.")
    try:
        defines = _defines(launches)
        calls = [_call(launch, entry, source, {**macros, **defines}) for launch in launches]
        workspace = max(whole_number(WORKSPACE, launch.get(WORKSPACE, 0), 0, 2**40) for launch in launches)
    except (DefinitionError, Infeasible):
        raise
    except InputError as error:
        raise DefinitionError(f"In what launch returns: {error}") from None
    if source.mentions("TILING_KEY_IS") and "TILING_KEY_VAR" not in defines:
        raise DefinitionError("The source asks TILING_KEY_IS, so launch must give a tiling_key.")
    if source.mentions("GetUserWorkspace"):
        workspace += SYSTEM_WORKSPACE_BYTES
    # A macro would break the declaration of a template parameter of its name. The value is passed as the argument.
    parameters = {declared_name(text) for each in source.entries.values() for text in each.template}
    used = {name: value for name, value in macros.items() if name not in parameters and not source.sets(name)}
    return Plan(calls, {name: value for name, value in used.items() if source.may_read(name)} | defines, workspace)


def sets(given: Any, name: str) -> bool:
    """Is this macro among the `defines` of what `launch` returned?"""
    if isinstance(given, list | tuple):
        return any(sets(launch, name) for launch in given)
    return isinstance(given, Mapping) and isinstance(given.get("defines"), Mapping) and name in given["defines"]


def _defines(launches: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    defines: dict[str, str] = {}
    for launch in launches:
        for key in launch.keys() - set(_KEYS):
            raise unknown("key", key, _KEYS)
        if not isinstance(own := launch.get("defines", {}), Mapping):
            raise InputError(f"defines must be a dict of macros, not {own!r}.")
        if "tiling_key" in launch:
            own = {**own, "TILING_KEY_VAR": whole_number("tiling_key", launch["tiling_key"], 0, 2**64 - 1)}
        for name, value in own.items():
            if not IDENTIFIER.fullmatch(str(name)) or "\n" in macro_text(value):
                raise InputError(f"defines must map C identifiers to values of one line, not {name!r} to {value!r}.")
            if defines.setdefault(name, macro_text(value)) != macro_text(value):
                raise InputError(f"The launches are built together, so they must agree on {name}.")
    return defines


def _call(launch: Mapping[str, Any], entry: str | None, source: Declarations, macros: Mapping[str, str]) -> Call:
    entry, arguments = launch.get("entry", entry), launch.get("arguments")
    if not isinstance(arguments, list | tuple):
        raise InputError(f"arguments must be a list, in the order of the kernel's parameters, not {arguments!r:.60}.")
    blocks = whole_number("blocks", launch.get("blocks"), -(2**63))
    if not 1 <= blocks <= MOST_BLOCKS:
        raise Infeasible(f"blocks must be from 1 to {MOST_BLOCKS:,}, not {blocks}.")
    if not (isinstance(entry, str) and (parts := _ENTRY.fullmatch(entry.strip()))):
        raise DefinitionError(f"The entry must be a function's name, such as add or add<float>, not {entry!r}.")
    declared = source.entries.get(parts[2])
    # A macro may write the function, or paste its name together.
    if declared is None and not (
        re.search(r"#\s*define\b(.*\\\n)*.*__global__", source.code) and source.may_read(parts[2])
    ):
        raise DefinitionError(str(unknown("__global__ function in the source:", parts[2], source.entries)))
    name = declared.name if declared and parts[1] == parts[2] else parts[1]
    if parts[3] is not None:
        name += "<" + re.sub(r"\w+", lambda word: macros.get(word[0], word[0]), parts[3]) + ">"
    elif declared and declared.template:
        name += f"<{', '.join(_template_arguments(declared, arguments, macros))}>"
    parameters = declared.parameters if declared else []
    texts = parameters if len(parameters) == len(arguments) else [""] * len(arguments)
    structs = {
        index: _struct(value, texts[index], launch.get("struct"), source)
        for index, value in enumerate(arguments)
        if isinstance(value, Mapping)
    }
    return Call(name, blocks, arguments, structs, parameters)


def _template_arguments(entry: Entry, arguments: Sequence[Any], macros: Mapping[str, str]) -> list[str]:
    """A type is that of the first tensor that is declared with it, else the case's. A value is the knob of its name."""
    chosen = []
    for text in entry.template:
        name = declared_name(text)
        if name not in macros and text.startswith(("typename", "class")):
            pairs = zip(entry.parameters, arguments, strict=False)
            tensors = [given for own, given in pairs if isinstance(given, str) and re.search(rf"\b{name}\s*\*", own)]
            if tensors or "=" not in text:
                chosen.append(macros.get(f"DTYPE_{tensors[0].upper()}" if tensors else "", macros["DTYPE"]))
                continue
        if name not in macros and "=" not in text:
            raise DefinitionError(
                f"{entry.name} is a template, and nothing gives its parameter {name}. "
                f"Make that a knob in capitals, or write the entry as {entry.name}<...>."
            )
        chosen.append(macros.get(name, text.partition("=")[2].strip()))
    return chosen


def _paths(fields: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        if not IDENTIFIER.fullmatch(str(name)):
            raise InputError(f"A struct's field must be a C identifier, not {name!r}.")
        flat |= _paths(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def _struct(fields: Mapping[str, Any], parameter: str, named: Any, source: Declarations) -> Struct:
    paths = _paths(fields)
    if not _RAW_ADDRESS.search(parameter):
        words = re.findall(r"\w+", parameter)
        own = [name for name in source.structs if name.rpartition("::")[2] in words]
        if len(own) == 1:
            _require_whole(own[0], fields, source)
        return Struct(None, paths)
    if named is None:  # GM_ADDR does not say which struct it is
        shared = {name: len(fields.keys() & members) for name, members in source.structs.items()}
        fitting = [name for name, count in shared.items() if count == max(shared.values()) > 0]
        # A kernel's class often has members with the names of its tiling's fields.
        cast = [name for name in fitting if source.reads_from_memory(name.rpartition("::")[2])]
        if len(cast or fitting) != 1:
            problem = f"{' and '.join(fitting)} fit alike" if fitting else "no struct of the source fits"
            raise DefinitionError(
                f"launch gives {declared_name(parameter)} the fields {', '.join(fields)}, and {problem}. "
                'Name the type, as "struct": "TilingData", or pass a numpy array.'
            )
        (named,) = cast or fitting
    if not (isinstance(named, str) and _ENTRY.fullmatch(named)):
        raise InputError(f"struct must be the name of a type, not {named!r}.")
    _require_whole(named, fields, source)
    return Struct(named, paths)


def _require_whole(struct: str, fields: Mapping[str, Any], source: Declarations) -> None:
    """A field that is left out would be 0. One that the source never reads may be padding."""
    members = source.structs.get(struct, {})
    if not fields.keys() <= members.keys():
        return  # the compiler knows better which of them exist
    for name, has_default in members.items():
        if not (name in fields or has_default) and re.search(rf"(\.|->)\s*{name}\b", source.code):
            raise DefinitionError(f"The kernel reads the field {name} of {struct}, which launch does not give.")
