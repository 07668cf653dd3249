"""Finds how the vendor's build compiles a project's kernel: its entry file, macros, auto-sync and header folders."""

import contextlib
import glob
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bn3dlab.cases.case_file import SOCS
from bn3dlab.core.errors import DefinitionError
from bn3dlab.core.text import decode
from bn3dlab.own_kernel import declarations
from bn3dlab.own_kernel.launch_tiler import KernelFile
from bn3dlab.projects import ARCH_FOLDERS, cmake_files, opbase
from bn3dlab.projects.cmake_files import UNKNOWN
from bn3dlab.projects.opdef import OpDef
from bn3dlab.toolchain import build

DEFAULT_MODE = "HIGH_PERFORMANCE"
_CONFIG = "scripts/kernel/binary_config/ascendc_config.json"
_KEYWORDS = re.compile("KERNEL_(SRC|DIR|FILE)|COMPUTE_UNITS?|AUTO_SYNC|OPTIONS|OP_TYPE|IMPL_MODE|SIMPLIFIED_KEY")
# Macros, folders and auto-sync go their own ways. The rest is for the vendor's scripts, or would judge our launcher.
_NOT_PASSED = re.compile(
    r"(?<!\S)(-[DUI] ?|-Werror|--(cce-auto-sync(?!-)|oom|save-temp|tiling_key|op_|kernel-|input-param|impl-mode))\S*"
)
_LLVM = (
    "-cce-aicore-stack-size=0x8000",
    "-cce-aicore-function-stack-size=0x8000",
    "-cce-aicore-record-overflow=false",
    "-cce-aicore-addr-transform",
    "-cce-aicore-dcci-insert-for-scalar=false",
)
_SHARED_HEADERS = ("common/inc/op_kernel", "common/include/op_kernel", "common/include/kernel", "common/inc/kernel")
_GROUP_HEADERS = ("common/op_kernel", "common/inc/kernel")  # beside the project


@dataclass(frozen=True)
class KernelBuild(KernelFile):
    entry: declarations.Entry
    defines: dict[str, str]
    options: list[str]  # for the vendor's compiler alone
    mode: str  # its impl_mode, in capitals
    notes: list[str]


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


def _commands(calls: cmake_files.Calls, names: tuple[str, ...], chip: str) -> Iterator[dict[str, list[str]]]:
    """Yields the arguments of each such command for the chip, by keyword. Those before any are under ''."""
    for words in (words for name, words in calls if name in names):
        arguments: dict[str, list[str]] = {(keyword := ""): []}
        for word in words:
            if _KEYWORDS.fullmatch(word):
                arguments[keyword := word.replace("UNITS", "UNIT")] = []
            else:
                arguments[keyword].append(word)
        units = [unit.lower() for unit in arguments.get("COMPUTE_UNIT", [])]
        if not units or any(unit.startswith((UNKNOWN.lower(), *SOCS[chip])) for unit in units):
            yield arguments


def _listed(repository: Path, op_type: str, chip: str) -> dict[str, Any]:
    """Returns the operator's entry for the chip in the repository's table. The vendor's script reads no other."""
    file = repository / _CONFIG
    text = decode(file.read_bytes(), file) if file.is_file() else ""
    name, rest = rf'"name"\s*:\s*"{op_type}"', r"(?:[^{}]|\{[^{}]*\})*"
    entries = re.findall(rf"\{{{rest}{name}{rest}\}}", text)
    listed: dict[str, Any] = {}
    try:
        if len(entries) != len(re.findall(name, text)):
            raise ValueError("its braces do not match")
        for entry in (entry for entry in entries if re.search(rf"\b({'|'.join(SOCS[chip])})\b", entry)):
            listed |= json.loads(re.sub(r",(?=\s*[]}])", "", entry))
        options = listed.get("compile_options") or {}
        return listed | {"compile_options": " ".join([*options.get("__ALL__", []), *(_for_chip(options, chip) or [])])}
    except (ValueError, TypeError, AttributeError) as error:
        raise DefinitionError(f"The entry of {op_type} in {file} cannot be read: {error}.") from None


def _settings(calls: cmake_files.Calls, listed: dict[str, Any], op_type: str, chip: str) -> tuple[bool, list[str]]:
    """Returns auto-sync and the compiler's options, as the vendor's scripts put them together."""
    custom = {}  # a later call for the same operators and chips replaces an earlier one
    for command in _commands(calls, ("npu_op_kernel_options", "add_ops_compile_options"), chip):
        named = {name.upper() for name in (*command[""], *command.get("OP_TYPE", []))}
        if named & {"ALL", op_type.upper(), UNKNOWN}:
            custom["ALL" not in named, "COMPUTE_UNIT" not in command] = command.get("OPTIONS", [])
    commands = list(_commands(calls, ("add_kernel_sources",), chip))
    for own in (True, False):  # the chip's own calls count if they set something, else those for all chips
        group = [command for command in commands if ("COMPUTE_UNIT" in command) == own]
        off = any(word.upper() in ("FALSE", UNKNOWN) for command in group for word in command.get("AUTO_SYNC", []))
        given = next((command["OPTIONS"] for command in reversed(group) if command.get("OPTIONS")), [])
        if off or given:
            break
    auto_sync = not off and str(_for_chip(listed.get("auto_sync"), chip)).lower() != "false"
    words = [*(word for key in sorted(custom) for word in custom[key]), *(given or [listed.get("compile_options", "")])]
    options = " ".join(words).split()
    for option in options:
        if setting := re.fullmatch(rf"--cce-auto-sync(?:=(\w*))?|({UNKNOWN})", option):
            auto_sync = not setting[2] and setting[1] in (None, "on", "true")
    return auto_sync, options


def _for_chip(value: Any, chip: str) -> Any:
    return next((value[soc] for soc in SOCS[chip] if soc in value), None) if isinstance(value, dict) else value


def home(folder: Path) -> Path:
    """Returns the folder of the kernel, which the smallest projects keep beside the host code."""
    return folder / "op_kernel" if (folder / "op_kernel").is_dir() else folder


def sources(folder: Path) -> list[Path]:
    return sorted(file for file in home(folder).rglob("*") if file.suffix in (".cpp", ".asc") and file.is_file())


def _candidates(folder: Path, definition: OpDef, chip: str, commands: list[dict[str, list[str]]]) -> list[Path]:
    """Lists the files that may hold the entry, likeliest first."""
    names = []
    for command in commands:
        for name in command.get("KERNEL_SRC", command.get("KERNEL_FILE", [])):
            names.append("/".join([*command.get("KERNEL_DIR", []), name]))
    for stem in filter(None, [definition.op_file, folder.name, snake_case(definition.op_type)]):
        names += [stem, *(f"{arch}/{stem}" for arch in ARCH_FOLDERS[chip])]
    named = [home(folder) / (name if name.endswith((".cpp", ".asc")) else f"{name}.cpp") for name in names]
    return list(dict.fromkeys(file for file in [*named, *sources(folder)] if file.is_file()))


def entries_of(source: Path) -> dict[str, declarations.Entry]:
    """Returns the __global__ functions of a source, or if it has none, those of the headers beside it that it reads."""

    def scan(file: Path) -> dict[str, declarations.Entry]:
        text = file.read_text(encoding="latin-1").replace("KERNEL_API ", "__global__ ")  # a macro of ops-nn
        return declarations.scan(text).entries if "__global__" in text else {}

    if entries := scan(source):
        return entries
    return {name: entry for file in build.read_sources([source]).paths for name, entry in scan(file).items()}


def _entry(folder: Path, definition: OpDef, files: list[Path]) -> tuple[Path, declarations.Entry]:
    wanted = {plain(name) for name in (definition.op_interface, definition.op_type) if name}
    found = []
    for file in files:
        entries = entries_of(file)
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
    """Links each op_kernel beside the others in the cache, and returns folders one to four levels below.

    The vendor's build copies them so, which lets ../norm_common/x.h name a neighbour's header.
    """
    patterns = ("*/*/*/op_kernel", "*/*/op_kernel") if repository != folder.parent else ()
    kernels = [repository / path for pattern in patterns for path in glob.glob(pattern, root_dir=repository)]
    links = {path.parent.name: path for path in [*kernels, *folder.parent.glob("*/op_kernel")]}
    for name in _SHARED_HEADERS:
        if (repository / name).is_dir():
            links["inc"] = repository / name
            links.setdefault("common", repository / name)
    stage = build.cache_folder() / "projects" / build.digest({name: str(path) for name, path in links.items()})
    build.write(stage / "_/_/_/_/empty", b"")
    for name in links.keys() - set(os.listdir(stage)):
        with contextlib.suppress(FileExistsError):
            (stage / name).symlink_to(links[name])
    return [stage / ("_/" * levels) for levels in range(1, 5)]


def header_folders(folder: Path, named_opbase: Path | None = None) -> list[Path]:
    """Returns the folders in which the kernel's headers are sought, but for those that its options name."""
    repository, base = _repository(folder), opbase.find(folder, named_opbase)
    shared = [repository / name for name in (*_SHARED_HEADERS, "utils/inc/kernel")]
    shared += [folder.parent / name for name in _GROUP_HEADERS]
    folders = [home(folder), *_side_by_side(folder, repository), *shared, *(base.includes() if base else [])]
    return [path for path in dict.fromkeys(folders) if path.is_dir()]


def configuration(folder: Path) -> list[Path]:
    """Returns the files outside the project that may say how its kernel is built."""
    repository = _repository(folder)
    above = [parent for parent in folder.parents if parent.is_relative_to(repository)]
    files = [repository / _CONFIG, *(parent / "CMakeLists.txt" for parent in above)]
    if any(re.search(rb"(?i)\binclude\s*\(", file.read_bytes()) for file in folder.rglob("CMakeLists.txt")):
        files += [
            file for parent in above for pattern in ("*.cmake", "cmake/**/*.cmake") for file in parent.glob(pattern)
        ]
    return files


def _for_the_compiler(options: list[str], auto_sync: bool, chip: str) -> list[str]:
    """Returns the options that only the vendor's compiler needs, with those that its build always adds."""
    text = _NOT_PASSED.sub("", " ".join(options))
    if chip == "ascend950":
        text = text.replace("-mllvm -cce-aicore-dcci-before-kernel-end=false", "--cce-no-dcache-flush")
    always = [*_LLVM, *["--cce-aicore-jump-expand=true"] * (chip == "ascend950"), *["-api-deps-filter"] * auto_sync]
    return [*text.split(), *(word for option in always for word in ("-mllvm", option)), "-DASCENDC_TPL_KERNEL"]


def find(folder: Path, definition: OpDef, chip: str, named_opbase: Path | None = None) -> KernelBuild:
    repository, op_type = _repository(folder), definition.op_type
    cmake = cmake_files.evaluate(folder, repository, chip)
    given = [
        command
        for command in _commands(cmake.calls, ("add_kernel_sources", "npu_op_kernel_sources"), chip)
        if command.get("OP_TYPE", [op_type]) == [op_type]
    ]
    given = sorted(given, key=lambda command: "COMPUTE_UNIT" in command)[::-1]  # the chip's own last one goes first
    source, entry = _entry(folder, definition, _candidates(folder, definition, chip, given))
    # The vendor's build of experimental/ skips the table, whose entry of that name is another operator's.
    listed = {} if folder.is_relative_to(repository / "experimental") else _listed(repository, op_type, chip)
    auto_sync, options = _settings(cmake.calls, listed, op_type, chip)
    doubt = cmake.problem
    if not doubt and _settings(cmake.otherwise, listed, op_type, chip)[0] != auto_sync:
        doubt = f"it depends on a value from outside the project's files ({', '.join(cmake.unknowns)})"
    notes = [f"Auto-sync on {chip} is taken as off, since it cannot be settled: {doubt.rstrip('.')}."] if doubt else []
    auto_sync = auto_sync and not doubt

    defines: dict[str, str] = {}
    named = []
    for flag, name, value in re.findall(r"(?:^| )-([DUI]) ?([^ =]+)(=\S*)?", " ".join(options)):
        if flag == "I":
            named.append(folder / "op_kernel" / name)
        elif flag == "U":
            defines.pop(name, None)
        else:
            defines[name] = value[1:] if value else "1"
    included = [source.parent, *header_folders(folder, named_opbase), *named]
    folders = [path for path in dict.fromkeys(included) if path.is_dir()]
    modes = [mode for command in given for mode in command.get("IMPL_MODE", [])]
    modes += [*re.findall(r"--impl-mode=(\S+)", " ".join(options)), str(listed.get("impl_mode", ""))]
    mode = modes[0].partition(",")[0].upper() or DEFAULT_MODE
    return KernelBuild(
        source, folders, auto_sync, entry, defines, _for_the_compiler(options, auto_sync, chip), mode, notes
    )
