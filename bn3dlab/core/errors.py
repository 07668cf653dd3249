"""The errors whose message is meant for the user. The command line prints them without a traceback."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral
from typing import Any

# A flag that is also a keyword of that name. One in a `command` is left alone.
_FLAG = re.compile(r"`.*?`|(?<=[ (])--(shape|dtype|tensors|tile|testcase|op-type|storage|out|name|results)(?![\w=-])")


class Bn3dlabError(Exception):
    exit_status = 2
    report: Any = None  # from `check`: what was found before it raised

    def __init__(self, message: str, file: str = "", line: int = 0) -> None:
        super().__init__(message)
        self.file, self.line = file, line  # in the user's code, where that is known

    def _render_traceback_(self) -> list[str]:
        """Makes a notebook show the message alone, so that a compiler's lines are not lost under our own frames."""
        return [f"{type(self).__name__}: {self.for_python()}"]

    def for_python(self) -> str:
        """Returns the message with keywords in the place of the command line's flags."""
        first, *rest = str(self).partition("\n")  # the rest may quote the user's source
        return "".join([_FLAG.sub(lambda flag: f"{flag[1].replace('-', '_')}=" if flag[1] else flag[0], first), *rest])


class InputError(Bn3dlabError, ValueError):
    """An argument or a file has a value that cannot be used."""


class InputTypeError(InputError, TypeError):
    """An argument has the wrong type or dtype."""


class DefinitionError(InputError):
    """An operator's definition has a mistake."""


class Unsupported(DefinitionError):
    """A project needs what bn3dlab leaves out, such as the cube cores."""


class Infeasible(InputError):
    """The kernel's tiling function refuses this case or configuration."""


class NotJudged(InputError):
    """The kernel ran, but nothing shows whether its values are right."""


class TooLarge(InputError):
    """A case needs more memory than the limit."""


class BackendError(Bn3dlabError, RuntimeError):
    """A back end cannot run here."""


class NoKernel(BackendError):
    """The operator has no kernel for a back end."""


class WorkerError(BackendError):
    """A worker died through no fault of the kernel's, so nothing was judged."""


class BuildError(BackendError):
    """A variant did not compile or load."""


class ToolchainError(BuildError):
    """A build failed through no fault of the variant's, so the failure is never stored."""


class DeviceFault(BackendError):
    """The card reported an error while running."""

    exit_status = 1


class StoreError(Bn3dlabError, RuntimeError):
    """A stored file is damaged or comes from a newer release. It is left as it is."""


class CheckFailed(Bn3dlabError, RuntimeError):
    """A result is wrong, or a notebook's cell failed."""

    exit_status = 1


class HazardError(CheckFailed):
    """The emulator found a fault in the kernel. `findings` lists them all."""

    findings: list[Any]


class HostFault(CheckFailed):
    """A project's host code crashed, or ended its process."""


class HostHang(HostFault):
    """A project's host code did not end."""


class NoWinner(CheckFailed):
    """No trial of a sweep was correct. `sweep` holds the trials with their reasons."""

    sweep: Any


def unknown(what: str, given: object, known: Iterable[str]) -> InputError:
    names = {name.lower(): name for name in known}
    close = get_close_matches(str(given).lower(), names, n=1)
    hint = f" Did you mean {names[close[0]]!r}?" if close else ""
    return InputError(f"Unknown {what} {given!r}.{hint} Expected one of: {', '.join(names.values()) or '(none)'}.")


def whole_number(name: str, value: Any, low: int, high: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputTypeError(f"{name} must be a whole number, not {value!r}.")
    if not low <= int(value) <= high:
        expected = f"at least {low}" if int(value) < low else f"at most {high}"
        raise InputError(f"{name} must be {expected}, not {value}.")
    return int(value)
