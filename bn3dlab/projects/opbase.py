"""Finds the user's copy of opbase, which holds atvoss: the templates in which many of the 950's kernels are written."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from bn3dlab.core.errors import InputError
from bn3dlab.toolchain import build

SETTING = "BN3DLAB_OPBASE"
HOW_TO_GET = (
    "Run `git clone https://gitcode.com/cann/opbase.git` beside the project's repository, or name a checkout with "
    f"{SETTING}, or with `opbase=` in op.py."
)
_HEADERS = "pkg_inc/op_common/atvoss"
_NEAR = ("opbase", "ops-base", "third_party/opbase")  # the last is where the vendor's build.sh downloads it
_MOST_LEVELS = 6  # from a project up to the folder that holds its repository


@dataclass(frozen=True)
class Opbase:
    root: Path

    def includes(self) -> list[Path]:
        """Returns a folder with links to atvoss alone, since opbase's other headers would hide our own."""
        stage = build.cache_folder() / "opbase" / build.digest(str(self.root))
        for folder in ("_", "op_common"):
            build.write(stage / folder / "empty", b"")
        for name in ("atvoss", "op_common/atvoss"):
            with contextlib.suppress(FileExistsError):
                (stage / name).symlink_to(self.root / _HEADERS)
        return [stage / "_/.."]  # the emulator takes this spelling for a link, and names the file itself

    def tiling_sources(self) -> list[Path]:
        """Returns the sources of atvoss's tiling. CANN has them only as a library, built for its own headers."""
        return sorted((self.root / "src/op_common/atvoss").rglob("*.cpp"))


def find(folder: Path, named: Path | None = None) -> Opbase | None:
    """Returns the one that op.py or the setting names, else the nearest checkout above the project, else CANN's."""
    if given := named or os.environ.get(SETTING):
        root = Path(given).expanduser().resolve()
        if not (root / _HEADERS).is_dir():
            raise InputError(f"{'opbase' if named else SETTING} names {root}, which has no {_HEADERS}. {HOW_TO_GET}")
        return Opbase(root)
    roots = [above / name for above in [folder, *folder.parents][: _MOST_LEVELS + 1] for name in _NEAR]
    if home := os.environ.get("ASCEND_HOME_PATH"):
        roots += [Path(home), *sorted(Path(home).glob("*-linux"))]
    return next((Opbase(root.resolve()) for root in roots if os.path.isdir(root / _HEADERS)), None)
