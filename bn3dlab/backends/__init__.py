"""The back ends, behind one protocol, and the choice among them."""

from contextlib import suppress

from bn3dlab.backends.base import Backend
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.backends.cpu import Cpu
from bn3dlab.backends.npu import Npu
from bn3dlab.backends.sim import DEFAULT_CHIP, Sim
from bn3dlab.core.case import Case
from bn3dlab.core.errors import BackendError, Infeasible, NoKernel, unknown
from bn3dlab.emulator.chips import CHIPS, find_chip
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


def card_for(operator: Operator, chip: str | None) -> Npu | None:
    """Returns the card, if there is one that works and that the operator supports."""
    with suppress(BackendError):
        if cann.card_in_sight() and (card := Npu(chip)).chip in (operator.chips or CHIPS):
            return card
    return None


def chips_for(operator: Operator, name: str, chip: str | None) -> list[str | None]:
    """Returns the chips that a back end can run the operator on, the default first. Only `sim` has more than one."""
    card = select(name, chip) if name == "npu" else card_for(operator, chip) if name == "auto" else None
    if card:
        return [card.chip]
    if chip is not None:
        return [find_chip(chip).name]
    if name == "sim" or (name == "auto" and not operator.has_cpu_kernel):
        return [*dict.fromkeys([emulated_chip(operator), *operator.chips])]
    return [None]


def kernel_for(operator: Operator, case: Case, name: str, chip: str | None = None) -> BoundKernel:
    """Binds the operator to a case and a back end.

    `auto` takes a card if one can run the case, else the operator's cpu kernel, else the emulator.
    """
    no_card = []
    if name == "auto" and cann.card_in_sight():
        try:
            kernel = BoundKernel(operator, case, Npu(chip))
            kernel.tiler.require_a_fit()
            return kernel
        except (BackendError, Infeasible) as error:
            no_card = [f"Ran on {'cpu' if operator.has_cpu_kernel else 'sim'}, not on a card. {error}"]
    if name == "auto" and not operator.has_cpu_kernel:
        why = no_card or [f"Ran on the emulator, since there is no card and {operator.name} has no cpu kernel."]
        return BoundKernel(operator, case, Sim(chip or emulated_chip(operator)), why)
    if name not in ("auto", "cpu"):
        return BoundKernel(operator, case, select(name, chip or (emulated_chip(operator) if name == "sim" else None)))
    notes = [f"This is the cpu kernel. For the AscendC kernel on {chip}, use the sim back end."] if chip else []
    try:
        return BoundKernel(operator, case, Cpu(chip), [*notes, *no_card])
    except NoKernel as error:
        raise NoKernel(
            f'{error} To run its AscendC source on the emulator, ask for the sim back end: backend="sim".'
        ) from None
