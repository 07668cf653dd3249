"""The back ends, behind one protocol, and the choice among them."""

from bn3dlab.backends.base import Backend
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.backends.cpu import Cpu
from bn3dlab.backends.npu import Npu
from bn3dlab.backends.sim import DEFAULT_CHIP, Sim
from bn3dlab.core.case import Case
from bn3dlab.core.errors import BackendError, Infeasible, NoKernel, unknown
from bn3dlab.operators import Operator
from bn3dlab.toolchain import cann

BACKENDS: dict[str, type[Backend]] = {"cpu": Cpu, "sim": Sim, "npu": Npu}


def select(name: str, chip: str | None = None) -> Backend:
    if not isinstance(name, str) or name not in BACKENDS:
        raise unknown("backend", name, ["auto", *BACKENDS])
    return BACKENDS[name](chip)


def emulated_chip(operator: Operator) -> str:
    """Returns the chip to emulate where none is named."""
    return operator.chips[0] if operator.chips and DEFAULT_CHIP not in operator.chips else DEFAULT_CHIP


def kernel_for(operator: Operator, case: Case, name: str, chip: str | None = None) -> BoundKernel:
    """Binds the operator to a case and a back end. `auto` takes a card if one can run the case, else the cpu."""
    if name == "sim" and chip is None:
        chip = emulated_chip(operator)
    if name not in ("auto", "cpu"):
        return BoundKernel(operator, case, select(name, chip))
    notes = [f"This is the cpu kernel. For the AscendC kernel on {chip}, use the sim back end."] if chip else []
    why_no_card = ""
    if name == "auto" and cann.card_in_sight():
        try:
            kernel = BoundKernel(operator, case, Npu(chip))
            kernel.tiler.require_a_fit()
            return kernel
        except (BackendError, Infeasible) as error:
            notes.append(f"Ran on cpu, not on a card. {error}")
            why_no_card = f" {error}"
    try:
        return BoundKernel(operator, case, Cpu(chip), notes)
    except NoKernel as error:
        no_card = " No card can run it here either, so only sim is left." if name == "auto" else ""
        raise NoKernel(
            f"{error}{no_card} To run its AscendC source on the emulator, ask for the sim back end: "
            f'--backend sim, or backend="sim".{why_no_card}'
        ) from None
