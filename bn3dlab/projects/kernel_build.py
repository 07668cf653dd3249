"""Finds how the vendor's build compiles a project's kernel: its entry file, macros, auto-sync and header folders."""

import contextlib
import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bn3dlab.cases.case_file import SOCS
from bn3dlab.core.errors import DefinitionError
from bn3dlab.core.text import decode
from bn3dlab.own_kernel import declarations
from bn3dlab.own_kernel.launch_tiler import KernelFile
from bn3dlab.projects import ARCH_FOLDERS
from bn3dlab.projects.opdef import OpDef
from bn3dlab.toolchain import build

_CONFIG = "scripts/kernel/binary_config/ascendc_config.json"
_KEYWORDS = re.compile(
    "KERNEL_(SRC|DIR|FILE)|COMPUTE_UNITS?|AUTO_SYNC|OPTIONS|OP_TYPE|IMPL_MODE|SIMPLIFIED_KEY|SRC_BASE|TILING_LIBRARY"
)
_COMMAND = re.compile(r"\b(\w+)\s*\(((?:[^()]|\([^()]*\))*)\)")
_SHARED_HEADERS = ("common/inc/op_kernel", "common/include/op_kernel", "common/include/kernel", "common/inc/kernel")
_LEFT_OUT = {"atvoss": r"atvoss/", "SIMT": r"\bSimt::|__simt_vf__", "cube cores": r"REGIST_MATMUL_OBJ|\bMmad\b"}


@dataclass(frozen=True)
class KernelBuild(KernelFile):
    entry: declarations.Entry
    defines: dict[str, str]


def snake_case(op_type: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z]|V\d)|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", op_type).lower()


def plain(name: str) -> str:
    """Returns a spelling in which AddRmsNorm and add_rms_norm are one name."""
    return name.replace("_", "").lower()


def supports(definition: OpDef, chip: str) -> bool:
    return not definition.socs or any(soc.lower() in SOCS[chip] for soc in definition.socs)


def _repository(folder: Path) -> Path:
    marked = (root for root in folder.parents[:4] if (root / _CONFIG).is_file() or (root / "build.sh").is_file())
    return next(marked, folder.parent)


def _cmake(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Yields each command with its words. No condition is worked out, so a variable holds all it is ever given."""
    nested = [path for path in sorted(folder.glob("op_kernel/*/")) if not path.name.startswith("arch")]
    variables: dict[str, str] = {}
    for file in (part / "CMakeLists.txt" for part in (folder, folder / "op_host", folder / "op_kernel", *nested)):
        text = re.sub(r"#.*", "", decode(file.read_bytes(), file)) if file.is_file() else ""
        for name, given in _COMMAND.findall(text):
            expanded = re.sub(r"\$\{(\w+)\}", lambda used: variables.get(used[1], used[0]), given)
            words = re.findall(r'[^\s;"]+', expanded)
            match name.lower(), words:
                case ("set", [variable, *values]) | ("list", ["APPEND", variable, *values]):
                    values = values[: values.index("CACHE")] if "CACHE" in values else values
                    variables[variable] = " ".join(dict.fromkeys([*variables.get(variable, "").split(), *values]))
            yield name.lower(), words


def _commands(folder: Path, names: tuple[str, ...], chip: str) -> Iterator[dict[str, list[str]]]:
    """Yields the arguments of each such command for the chip, by keyword. Those before any are under ''."""
    for words in (words for name, words in _cmake(folder) if name in names):
        arguments: dict[str, list[str]] = {(keyword := ""): []}
        for word in words:
            if _KEYWORDS.fullmatch(word):
                arguments[keyword := word.replace("UNITS", "UNIT")] = []
            else:
                arguments[keyword].append(word)
        units = [unit.lower() for unit in arguments.get("COMPUTE_UNIT", [])]
        if not units or any(unit.startswith(("$", *SOCS[chip])) for unit in units):
            yield arguments


def _in_force(sources: list[dict[str, list[str]]]) -> list[dict[str, list[str]]]:
    """Returns the chip's own commands if they set something, else all, as the vendor's build does."""
    own = [command for command in sources if "COMPUTE_UNIT" in command]
    return own if any(_turns_sync_off(command) or "OPTIONS" in command for command in own) else sources


def _turns_sync_off(command: dict[str, list[str]]) -> bool:
    """Tells whether a command turns auto-sync off. An unknown value counts as off, which hides no race."""
    return any(word.lower() not in ("true", "on") for word in command.get("AUTO_SYNC", []))


def _listed(repository: Path, op_type: str, chip: str) -> tuple[bool, list[str]]:
    """Returns auto-sync and the compiler's options, from the repository's table."""
    file = repository / _CONFIG
    try:
        entries = json.loads(decode(file.read_bytes(), file)) if file.is_file() else []
        own = [entry for entry in entries if entry["name"] == op_type]
        own = [entry for entry in own if {*entry.get("compute_units", [])} & {*SOCS[chip]}] or own
        entry = own[0] if own else {}
        auto_sync = _for_chip(entry.get("auto_sync"), chip)
        options = shlex.split(" ".join(_for_chip(entry.get("compile_options"), chip) or []))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DefinitionError(f"{file} cannot be read: {error}.") from None
    return str(auto_sync).lower() != "false", options


def _for_chip(value: Any, chip: str) -> Any:
    return next((value[soc] for soc in SOCS[chip] if soc in value), None) if isinstance(value, dict) else value


def _candidates(folder: Path, definition: OpDef, chip: str, commands: list[dict[str, list[str]]]) -> list[Path]:
    """Lists the files that may hold the entry, likeliest first."""
    home = folder / "op_kernel" if (folder / "op_kernel").is_dir() else folder
    names = []
    for command in commands:
        for name in command.get("KERNEL_SRC", command.get("KERNEL_FILE", [])):
            names.append("/".join([*command.get("KERNEL_DIR", []), name]))
    for stem in filter(None, [definition.op_file, folder.name, snake_case(definition.op_type)]):
        names += [stem, *(f"{arch}/{stem}" for arch in ARCH_FOLDERS[chip])]
    named = [home / (name if name.endswith((".cpp", ".asc")) else f"{name}.cpp") for name in names]
    others = sorted(file for file in home.rglob("*") if file.suffix in (".cpp", ".asc"))
    return list(dict.fromkeys(file for file in [*named, *others] if file.is_file()))


def _entry(folder: Path, definition: OpDef, files: list[Path]) -> tuple[Path, declarations.Entry]:
    wanted = {plain(name) for name in (definition.op_interface, definition.op_type) if name}
    found = []
    for file in files:
        entries = declarations.scan(file.read_text(encoding="latin-1")).entries
        found += [(file, entry) for entry in entries.values()]
        for name, entry in entries.items():
            if plain(name) in wanted:
                return file, entry
    if len(found) == 1:
        return found[0]
    raise DefinitionError(
        f"No source under {folder / 'op_kernel'} has a __global__ function named "
        f"{definition.op_interface or snake_case(definition.op_type)}, the entry of {definition.op_type}."
    )


def _side_by_side(folder: Path, repository: Path) -> list[Path]:
    """Links each op_kernel beside the others in the cache, and returns folders one, two and three levels below.

    The vendor's build copies them so, which lets ../norm_common/x.h name a neighbour's header.
    """
    patterns = ("*/*/*/op_kernel", "*/*/op_kernel") if repository != folder.parent else ()
    kernels = [path for pattern in patterns for path in repository.glob(pattern)]
    links = {path.parent.name: path for path in [*kernels, *folder.parent.glob("*/op_kernel")]}
    for name in _SHARED_HEADERS:
        if (repository / name).is_dir():
            links["inc"] = repository / name
            links.setdefault("common", repository / name)
    stage = build.cache_folder() / "projects" / build.digest({name: str(path) for name, path in links.items()})
    build.write(stage / "_/_/_/empty", b"")
    for name, path in links.items():
        with contextlib.suppress(FileExistsError):
            (stage / name).symlink_to(path)
    return [stage / "_", stage / "_/_", stage / "_/_/_"]


def find(folder: Path, definition: OpDef, chip: str) -> KernelBuild:
    repository = _repository(folder)
    op_type = definition.op_type
    sources = [
        command
        for command in _commands(folder, ("add_kernel_sources", "npu_op_kernel_sources"), chip)
        if command.get("OP_TYPE", [op_type]) == [op_type]
    ]
    sources.sort(key=lambda command: "COMPUTE_UNIT" not in command)  # a chip's own goes before that for all
    source, entry = _entry(folder, definition, _candidates(folder, definition, chip, sources))
    auto_sync, options = _listed(repository, op_type, chip)
    for command in reversed(_in_force(sources)):
        auto_sync = auto_sync and not _turns_sync_off(command)
        options += command.get("OPTIONS", [])
    for command in _commands(folder, ("npu_op_kernel_options", "add_ops_compile_options"), chip):
        if {"ALL", op_type} & {*command[""], *command.get("OP_TYPE", [])}:
            options += command.get("OPTIONS", [])
    defines = {}
    for option in options:
        if setting := re.fullmatch(r"--cce-auto-sync=(\w+)", option):
            auto_sync = setting[1].lower() not in ("off", "false")
        elif macro := re.fullmatch(r"-D(\w+)(?:=([^$]*))?", option):
            defines[macro[1]] = "1" if macro[2] is None else macro[2]
    shared = [repository / name for name in _SHARED_HEADERS]
    included = [source.parent, folder / "op_kernel", *_side_by_side(folder, repository), *shared]
    return KernelBuild(source, [path for path in dict.fromkeys(included) if path.is_dir()], auto_sync, entry, defines)


def require_emulated(kernel: KernelBuild) -> None:
    """Refuses what the emulator lacks, in the entry's file alone: a header's use may lie in a dead branch."""
    text = kernel.source.read_text(encoding="latin-1")
    code = declarations.scan(text).code
    includes = " ".join(re.findall(r"(?m)^\s*#\s*include.*", text))
    for what, pattern in _LEFT_OUT.items():
        if re.search(pattern, f"{code} {includes}") and not re.search(r"(?m)^\s*#\s*if", code):
            raise DefinitionError(f"{kernel.source} uses {what}, which the emulator leaves out.")
