"""The host half of a vendor-form project: its OpDef, infershape and tiling, built with the host's compiler."""

from pathlib import Path

from bn3dlab.operators.projects.host_types import Attribute, Call, OpDef, Parameter, TensorDesc, Tiling

__all__ = ["Attribute", "Call", "Host", "OpDef", "Parameter", "TensorDesc", "Tiling", "op_types"]


def op_types(folder: Path) -> list[str]:
    raise NotImplementedError


class Host:
    def __init__(self, folder: Path, chip: str, op_type: str | None = None) -> None:
        self.folder, self.chip, self.op_type = folder, chip, op_type

    def definition(self) -> OpDef:
        raise NotImplementedError

    def infer(self, call: Call) -> list[list[TensorDesc]]:
        raise NotImplementedError

    def tile(self, call: Call, cores: int, ub_bytes: int) -> Tiling:
        raise NotImplementedError

    def tiling_structs(self) -> str:
        raise NotImplementedError

    def sources(self) -> list[Path]:
        raise NotImplementedError
