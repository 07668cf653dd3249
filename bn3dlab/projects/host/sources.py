"""Finds the files of a project's host code, in its folder and in its repository. Their text is read only for names."""

import re
from functools import cached_property
from pathlib import Path

from bn3dlab.core.errors import InputError, unknown
from bn3dlab.projects import ARCH_FOLDERS, opbase
from bn3dlab.toolchain import build

_ARCH = re.compile(r"arch\d+|ascend\d\w*")
# For the aclnn call, graph mode, AI CPUs and tests.
_LEFT_OUT = re.compile(r"op_api|aclnn|fallback|aicpu|check_support|plugin|fusion_pass|framework|^tests?$|^stub$|^build")
_COMMENT = re.compile(r'//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*")', re.S)
_DEFINES = re.compile(r"\bOP_ADD\s*\(\s*(\w+)")
_INFERS = r"IMPL_OP(_INFERSHAPE)?OP_TYPE[^;]*\.\s*(Infer|InputsData)"
_TILES = r"IMPL_OP(_OPTILING)?OP_TYPE[^;]*\.\s*Tiling|IMPL_OP_OPTILING_\w+OP_TYPE"
_DEPENDENCIES = re.compile(r"\bDEPENDENCIES\s+((?:[a-z]\w*\s*)+)|_depends\s+([\w/\s]+)")
_COMMON_INCLUDES = ("inc", "inc/op_host", "inc/op_api", "inc/common", "include", "include/op_host", "include/common")
_MOST_LEVELS = 5  # from a project up to the top of its repository


def code(path: Path) -> str:
    """Returns a file's text without comments. Names are ASCII in every encoding that a compiler reads."""
    try:
        return _COMMENT.sub(lambda found: found[1] or " ", path.read_bytes().decode("latin-1"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _units(folder: Path) -> list[Path]:
    files = (path for path in sorted(folder.rglob("*")) if path.suffix in (".cpp", ".cc") and path.is_file())
    return [path for path in files if not any(map(_LEFT_OUT.search, path.relative_to(folder).parts))]


def _host(folder: Path) -> Path:
    """Returns the folder of the host code, which the smallest projects keep beside the kernel."""
    return folder / "op_host" if (folder / "op_host").is_dir() else folder


def op_types(folder: Path) -> list[str]:
    """Returns the operators that the project's op_host defines."""
    return sorted({name for path in _units(_host(folder)) for name in _DEFINES.findall(code(path))})


class Layout:
    """Where the host code of one operator lies, for one chip."""

    def __init__(self, folder: Path, chip: str, op_type: str | None, named_opbase: Path | None = None) -> None:
        self.folder = folder
        self.opbase = opbase.find(folder, named_opbase)
        self._arch_folders = ARCH_FOLDERS[chip]
        self._texts: dict[Path, str] = {}
        self._own = self._ranked(_units(_host(folder)))
        found = op_types(folder)
        if not found:
            build.read_sources(self._own)  # names a file that is UTF-16
            raise InputError(f"No file in {_host(folder)} defines an operator with OP_ADD.")
        if op_type is None and len(found) > 1:
            raise InputError(f"{_host(folder)} defines several operators. Name one of: {', '.join(found)}.")
        if op_type is not None and op_type not in found:
            raise unknown("operator", op_type, found)
        self.op_type = op_type or found[0]

    def text(self, path: Path) -> str:
        if path not in self._texts:
            self._texts[path] = code(path)
        return self._texts[path]

    def _rank(self, path: Path) -> int:
        """Returns 0 for a file in the chip's own folder, 1 if for every chip, and 2 if for another."""
        archs = [part for part in path.parts[-3:-1] if _ARCH.fullmatch(part)]
        return 1 if not archs else 0 if archs[-1] in self._arch_folders else 2

    def _ranked(self, paths: list[Path]) -> list[Path]:
        return sorted(paths, key=self._rank)

    def for_chip(self, paths: list[Path]) -> list[Path]:
        return [path for path in self._ranked(paths) if self._rank(path) < 2]

    @cached_property
    def _above(self) -> list[Path]:
        """Returns the folders up to the top of the repository. A project outside one has only its parent."""
        above = list(self.folder.parents)[:_MOST_LEVELS]
        tops = (top for top in above if any((top / name).is_dir() for name in ("common/inc", "common/include")))
        top = next(tops, self.folder.parent)
        return above[: above.index(top) + 1]

    def _projects(self, name: str) -> list[Path]:
        """Returns the nearest project of that name, if there is one."""
        for pattern in (name, f"*/{name}"):
            for above in self._above if len(self._above) > 1 or pattern == name else []:
                if found := [path for path in sorted(above.glob(pattern)) if (path / "op_host").is_dir()]:
                    return found[:1]
        return []

    @cached_property
    def _dependencies(self) -> list[Path]:
        """Returns the project, and those that CMake builds with it."""
        projects = [self.folder]
        for project in projects:
            for file in (project / "CMakeLists.txt", project / "op_host/CMakeLists.txt"):
                text = re.sub("#.*", "", file.read_bytes().decode("latin-1")) if file.is_file() else ""
                for name in " ".join(map(" ".join, _DEPENDENCIES.findall(text))).split():
                    projects += [path for path in self._projects(name.strip("/")) if path not in projects]
        return projects

    @cached_property
    def includes(self) -> list[Path]:
        hosts = [_host(project) for project in self._dependencies]
        common = [above / "common" / name for above in self._above for name in _COMMON_INCLUDES]
        archs = [host / arch for host in hosts for arch in self._arch_folders]
        folders = [hosts[0], self.folder, *common, *self._above, *hosts[1:], *archs, self.folder / "op_kernel"]
        folders += self.opbase.includes() if self.opbase else []
        return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]

    def _naming(self, pattern: str, paths: list[Path]) -> list[Path]:
        names_it = re.compile(pattern.replace("OP_TYPE", rf'\s*\(\s*"?{self.op_type}\b')).search
        return [path for path in paths if names_it(self.text(path))]

    @cached_property
    def _mentions(self) -> list[Path]:
        """Returns the files of the projects beside this one that have the operator's name as an argument."""
        hosts = sorted(self.folder.parent.glob("*/op_host")) if len(self._above) > 1 else []
        mention = re.compile(rb'\(\s*"?%b\b' % self.op_type.encode()).search
        return [path for host in hosts for path in _units(host) if mention(path.read_bytes())]

    def _registering(self, pattern: str, widely: bool) -> list[Path]:
        """Returns the files that match. With `widely` also a neighbour's that CMake does not name, as in a family."""
        neighbours = [path for project in self._dependencies[1:] for path in _units(project / "op_host")]
        found = self._naming(pattern, self._own + neighbours)
        if widely and not found:
            found = self._naming(pattern, self._mentions)
        return self.for_chip(found) or found

    def seeds(self, part: str) -> list[Path]:
        """Returns the files that register the operator's "definition", "tiling" or "infer". Linking finds the rest."""
        defining = self._naming("OP_ADDOP_TYPE", self._own)[:1]
        files = defining + self._naming("_AICORE_CONFIGOP_TYPE", self._own)
        if part == "tiling":
            files += self._registering(_TILES, not self._naming("SetTiling", files))
            files += self.for_chip(self._registering(r"REGISTER_\w*(TILING|TEMPLATE)\w*OP_TYPE", widely=False))
            # A project may register its tiling classes through a macro of its own.
            named = [path for path in self.for_chip(self._own) if "tiling" in f"{path.parent.name}/{path.name}"]
            files += [path for path in named if not re.search(r"OP_ADD|IMPL_OP", self.text(path))]
        if part == "infer":
            files += self._registering(_INFERS, not self._naming("SetInferShape", files))
        return list(dict.fromkeys(files))

    def graph_inference(self) -> list[Path]:
        """Returns the files of op_graph in which newer projects infer dtypes."""
        return self._naming(_INFERS, _units(self.folder / "op_graph"))

    def near(self, read: list[Path]) -> list[Path]:
        """Returns the sources that may define what the headers that were `read` declare."""
        hosts = [_host(project) for project in self._dependencies]
        hosts += [folder for path in read for folder in path.parents if folder.name == "op_host"]
        hosts += [above / "common" for above in self._above]
        hosts += [
            path.parent for path in read if path.is_relative_to(self._above[-1]) and path.parent not in self._above
        ]
        near = [path for host in dict.fromkeys(hosts) for path in self._ranked(_units(host))]
        if self.opbase and any("atvoss" in path.parts for path in read):
            near += self.opbase.tiling_sources()
        return [path for path in dict.fromkeys(near) if path not in read and "op_kernel" not in path.parts]

    def definers(self, symbols: list[str], read: list[Path]) -> list[Path]:
        """Returns a file that seems to define each symbol."""
        pool = self.near(read)
        found = []
        for name, pattern in map(_definition, symbols):
            found += [path for path in pool if name in self.text(path) and re.search(pattern, self.text(path))][:1]
        return list(dict.fromkeys(found))

    def kernel_headers(self) -> list[Path]:
        return self.for_chip(sorted((self.folder / "op_kernel").rglob("*.h")))

    def cmake_lists(self) -> list[Path]:
        return [folder / "CMakeLists.txt" for project in self._dependencies for folder in (project, _host(project))]

    def watched(self) -> list[Path]:
        """Returns the paths whose change calls for a new layout. A new or removed file changes its folder."""
        hosts = [_host(project) for project in self._dependencies]
        return [*self.cmake_lists(), *hosts, *hosts[0].glob("**/"), *self._own]


def _definition(symbol: str) -> tuple[str, str]:
    """Returns the bare name of what the linker misses, and a pattern for its definition."""
    bare = re.sub(r"\[abi:\w+\]", "", symbol)
    while (shorter := re.sub(r"<[^<>]*>", "", bare)) != bare:
        bare = shorter
    *scopes, name = map(re.escape, bare.split("(")[0].split()[-1].split("::"))
    if symbol.startswith(("vtable", "typeinfo", "VTT")):
        return name, rf"\b{name}::~?\w+\s*\([^;{{}}]*\)[\s\w]*[{{:=]"
    owner = rf"\b{scopes[-1]}(?:<[^<>]*>)?::" if scopes else ""
    # The last scope may be a class, which the definition names, or a namespace, which it need not.
    start = rf"(?:{owner}|[\w>][\s*&]+)" if scopes else r"[\w>][\s*&]+"
    if "(" not in bare:
        return name, rf"{start}{name}\s*[=\[{{]"
    return name.lstrip("\\~"), rf"{start}{name}\s*\((?:[^;{{}}()]|\([^;{{}}()]*\))*\)\s*(?:const\s*|noexcept\s*)*[{{:]"
