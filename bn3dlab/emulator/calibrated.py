"""calibration.json: for each chip, the cost model's constants as `calibrate` fitted them to a card."""

import os
import warnings
from pathlib import Path
from typing import Annotated

import msgspec

from bn3dlab import workspace
from bn3dlab.core.errors import StoreError
from bn3dlab.core.files import check_version
from bn3dlab.core.text import decode
from bn3dlab.emulator.chips import find_chip
from bn3dlab.toolchain.build import digest

FORMAT_VERSION = 1


class Stored(msgspec.Struct, frozen=True):
    card: str
    date: str
    model: str  # the model that the constants belong to
    constants: dict[str, Annotated[float, msgspec.Meta(ge=1e-6, le=1e12)]]


class _File(msgspec.Struct):
    version: int
    chips: dict[str, Stored]


def model_of(chip: str) -> str:
    """The constants that were not fitted shape those that were."""
    return digest(dict(find_chip(chip).constants))


def path(results: workspace.PathLike | None = None) -> Path:
    return workspace.results_folder(results) / "calibration.json"


def read(file: Path) -> dict[str, Stored]:
    if not file.exists():
        return {}
    try:
        content = msgspec.json.decode(decode(file.read_bytes(), file), type=dict)
        check_version(file, content.get("version"), FORMAT_VERSION)
        return msgspec.convert(content, _File).chips
    except msgspec.DecodeError as error:
        raise StoreError(f"{file} is damaged: {error}. Restore it, or move it away.") from None


def store(file: Path, chip: str, calibration: Stored | None) -> None:
    """None takes the chip's out. The other chips keep theirs."""
    from filelock import FileLock

    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"):
        chips = {name: each for name, each in {**read(file), chip: calibration}.items() if each}
        draft = file.with_name(f"{file.name}.tmp")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(_File(FORMAT_VERSION, chips))) + b"\n")
        os.replace(draft, file)


def in_use() -> dict[str, Stored]:
    usable = {}
    for chip, calibration in read(file := path()).items():
        if calibration.model == model_of(chip):
            usable[chip] = calibration
        else:
            message = f"{file} fits {chip} with another release's cost model, and is not used. Run `bn3dlab calibrate`."
            warnings.warn(message, stacklevel=1)
    return usable


def notes(chip: str) -> list[str]:
    """For any output that shows a modelled time."""
    if not (calibration := in_use().get(find_chip(chip).name)):
        return []
    return [f"The cost model is calibrated to {calibration.card}, on {calibration.date[:10]} ({path()})."]
