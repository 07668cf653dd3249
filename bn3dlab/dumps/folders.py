"""Lists all that a dump holds, at any depth, so that no output can lie in it unseen."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from bn3dlab.core.case import DTYPES, Array
from bn3dlab.core.errors import InputError
from bn3dlab.dumps.formats import READERS, Entry, head, unread
from bn3dlab.dumps.mapped import Mapped, flat_run
from bn3dlab.dumps.naming import REFERENCE, RESULT, is_reference

MAX_FILES = 10_000
# What other programs leave in a folder. macOS puts a ._NAME beside each file that it copies.
_LITTER = re.compile(r"\._.*|\.DS_Store|Thumbs\.db|__MACOSX|__pycache__|\.git.*|\.ipynb_checkpoints")
_USUAL_FOLDER = re.compile(r"\.|(in|out)puts?|before")
_NO_DATA = (".png", ".jpg", ".jpeg", ".svg", ".pdf", ".docx", ".so")
_PROSE = re.compile(r"readme.*|.*\.(md|rst|log)(\.\d+)?")
_TEXT = (".txt", ".csv", ".json", ".yaml", ".yml", ".toml", ".ini", ".py", ".sh", ".cpp", ".h", ".asc", ".err")
_NUMBER = re.compile(r"[-+]?([\d.]+(e[-+]?\d+)?|nan|inf(inity)?|true|false|0x[\da-f]+)", re.IGNORECASE)
_ATB_NAME = re.compile(r"(?P<side>in|out)tensor(?P<slot>\d+)\.bin", re.IGNORECASE)
# TYPE.NAME.TASK.STREAM.TIME.input.SLOT.FORMAT[.DTYPE].npy. The type Parameter is a graph's constant, not an operator.
_MINDSPORE_NAME = re.compile(
    r"(?!Parameter\.)(?P<operator>.+)(\.\d+){3}\.(?P<side>in|out)put\.(?P<slot>\d+)\.\w+(\.\w+)?\.npy"
)


def _walk(top: Path) -> tuple[list[Path], list[Path]]:
    """The files, and the subfolders."""
    files: list[Path] = []
    folders, seen, count = [top], {top.resolve()}, 0
    for folder in folders:
        with os.scandir(folder) as items:
            for item in items:
                if (count := count + 1) > MAX_FILES:
                    raise InputError(f"{top} holds more than the limit of {MAX_FILES:,} files and folders for a dump.")
                if _LITTER.fullmatch(item.name):
                    continue
                if not os.path.isdir(path := Path(item.path)):
                    files.append(path)
                elif path.resolve() not in seen:  # links may go in a circle
                    seen.add(path.resolve())
                    folders.append(path)
    return sorted(files), sorted(folders[1:])


def _is_numbers(text: str, share: float) -> bool:
    """A printed tensor is all numbers, or has this share of them among a few words that repeat: `y[7] = 0.12`."""
    words = re.findall(r"[\w.+-]+", re.sub(r"\d\d:\d\d:[\d.,]+", " time ", text))
    others = [word for word in words if not _NUMBER.fullmatch(word)]
    numbers = len(words) - len(others)
    return numbers > (share if numbers > 8 * len(set(others)) else 0.9) * len(words)


def _other_file(file: Path) -> Iterator[Entry]:
    """Under its whole name, which is no tensor's. A log, a picture or a program is left out."""
    start, suffix, is_prose = head(file), file.suffix.lower(), _PROSE.fullmatch(file.name.lower())
    text = start.decode("utf-16" if start.startswith(b"\xff\xfe") else "utf-8", errors="replace")
    is_text = not re.search(r"[\x00-\x06\x0e-\x1a]", text)
    is_numbers = _is_numbers(text, 0.3 if RESULT.search(file.name.lower()) and not is_prose else 0.6)
    if suffix in _NO_DATA or start.startswith(b"\x7fELF") or (is_prose and is_text and not is_numbers):
        return
    if suffix not in _TEXT:  # a few raw bytes may have no control character by chance
        is_text = is_text and "\ufffd" not in text[:-1] and bool(re.search(r"\w\w.*\s", text))
    cause = "it is in no form that bn3dlab reads"
    yield unread(file.name, str(file), cause, is_text and not is_numbers, file.stat().st_size)


def _narrowed(entry: Entry, mapped: Mapped) -> Array:
    """MindSpore widens bf16 to fp32, and keeps the dtype in the file's name."""

    def narrow(run: slice) -> Array:
        values = flat_run(array, run)
        if not np.array_equal(values.astype(DTYPES["bf16"]).astype(np.float32), values, equal_nan=True):
            raise InputError(f"{entry.where} is named bfloat16, and holds values that bf16 cannot.")
        return values

    array = entry.load()
    return mapped.gather(array.shape, DTYPES["bf16"], narrow) if array.dtype == np.float32 else array


def _read(file: Path, folder: str, mapped: Mapped, alone: bool) -> Iterator[Entry]:
    """`folder` is the path from the dump to the file, in lower case. A file that is `alone` is the whole dump."""
    if not file.is_file():
        yield unread(file.name, str(file), "it is a broken link, or no plain file")
        return
    if file.suffix.lower() not in READERS:
        yield from (replace(entry, harmless=is_reference(folder)) for entry in _other_file(file))
        return
    aside, slot = not _USUAL_FOLDER.fullmatch(folder), _slot(file)
    side = "output" if re.search(r"(^|/)(out(puts?)?|after)$", folder) else None
    try:
        held = list(READERS[file.suffix.lower()](file, mapped))
    except InputError as error:
        if not aside:
            raise
        held = [unread(file.name, str(file), str(error))]
    for entry in held:
        archive = "" if alone or entry.name == file.stem else file.name
        place = Path(folder, archive, entry.within.lstrip("/")).as_posix()
        # Neither a reference nor the output's memory before the launch says anything about the kernel.
        is_before = bool(slot and slot["side"].lower() == "out" and file.parent.name == "before")
        if is_before or REFERENCE.search(place.lower()):
            yield replace(entry, name=f"{place}/{entry.name}", harmless=is_before)
        elif slot:
            load = partial(_narrowed, entry, mapped) if entry.name.lower().endswith(".bfloat16") else entry.load
            yield replace(entry, load=load, position=int(slot["slot"]), side=f"{slot['side'].lower()}put", aside=aside)
        else:
            yield replace(entry, side=side, aside=aside)


def _slot(file: Path) -> re.Match[str] | None:
    return _ATB_NAME.fullmatch(file.name) or _MINDSPORE_NAME.fullmatch(file.name)


def _require_one_launch(path: Path, files: list[Path]) -> None:
    """Else one operator's inputs could be matched with another's outputs."""
    launches = set()
    for file in files:
        if (slot := _slot(file)) and not REFERENCE.search(str(file.parent.relative_to(path)).lower()):
            is_half = re.fullmatch("before|after|(in|out)puts?", file.parent.name)
            launches.add((file.parent.parent if is_half else file.parent) / slot.groupdict().get("operator", ""))
    if len(launches) > 1:
        first, second, *_ = sorted(launches)
        raise InputError(
            f"{path} holds the tensors of {len(launches)} launches, such as {first} and {second}. "
            "Give a folder with those of one."
        )


def entries(path: Path, mapped: Mapped) -> list[Entry]:
    """What one file holds, or all the files under a folder."""
    try:
        if not path.exists():
            raise InputError(f"{path} does not exist." + ("" if path.is_absolute() else f" Sought: {path.absolute()}."))
        if path.is_file() and path.suffix.lower() in (".npy", ".bin"):
            raise InputError(f"{path} is one tensor. Give the folder that holds a file for each.")
        files, subfolders = _walk(path) if path.is_dir() else ([path], [])
        if not any(file.suffix.lower() in READERS and file.is_file() for file in files):
            raise InputError(
                f"{path} is not a dump. Expected .npz, .safetensors, .pt, or a folder of .npy or .bin files."
            )
        top = path if path.is_dir() else path.parent
        _require_one_launch(top, files)
        held = {
            file: list(_read(file, file.parent.relative_to(top).as_posix().lower(), mapped, file == path))
            for file in files
        }
        filled = {folder for file in files if not all(entry.text for entry in held[file]) for folder in file.parents}
        bare = [folder for folder in subfolders if RESULT.search(folder.name.lower()) and folder not in filled]
        empty = [unread(f"{folder.name}/", str(folder), "it is a folder with no tensor") for folder in bare]
        return [entry for file in files for entry in held[file]] + empty
    except OSError as error:
        raise InputError(f"{error.filename or path} cannot be read: {error.strerror}.") from None
