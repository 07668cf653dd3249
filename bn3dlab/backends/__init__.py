"""The table of back ends, and the choice among them."""

from typing import TYPE_CHECKING

from bn3dlab.backends.base import Backend
from bn3dlab.backends.cpu import Cpu
from bn3dlab.backends.kernel import Kernel
from bn3dlab.backends.npu import Npu
from bn3dlab.backends.sim import Sim
from bn3dlab.core.case import Case
from bn3dlab.core.errors import BackendError, Infeasible, unknown
from bn3dlab.toolchain import cann

if TYPE_CHECKING:
    from bn3dlab.operators.base import Operator

BACKENDS: dict[str, type[Backend]] = {"cpu": Cpu, "sim": Sim, "npu": Npu}


def select(name: str, chip: str | None = None) -> Backend:
    if not isinstance(name, str) or name not in BACKENDS:
        raise unknown("backend", name, ["auto", *BACKENDS])
    return BACKENDS[name](chip)


def kernel_for(operator: "Operator", case: Case, name: str, chip: str | None = None) -> Kernel:
    """A back end that was asked for and cannot run is an error. `auto` takes a card if one can run the case."""
    if name not in ("auto", "cpu"):
        return Kernel(operator, case, select(name, chip))
    notes = [f"This is the cpu kernel. For the AscendC kernel on {chip}, use the sim back end."] if chip else []
    if name == "auto" and cann.card_in_sight():
        try:
            kernel = Kernel(operator, case, Npu(chip))
            kernel.tiling(kernel.default)
            return kernel
        except (BackendError, Infeasible) as error:
            notes.append(f"Ran on cpu, not on a card. {error}")
    return Kernel(operator, case, Cpu(chip), notes)
