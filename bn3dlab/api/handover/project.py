"""Fills the templates in kernels/runtime/export/ with one kernel's winners."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bn3dlab import __version__
from bn3dlab.api.handover.sources import copy_sources, read_text
from bn3dlab.backends.kernel import Kernel
from bn3dlab.core import workspace
from bn3dlab.core.case import DTYPES, Case, Config, shape_text
from bn3dlab.core.errors import InputError
from bn3dlab.emulator import CHIPS
from bn3dlab.tuning.table import MAX_SIZE_RATIO

_TEMPLATES = workspace.SHIPPED / "kernels/runtime/export"


@dataclass(frozen=True)
class Winner:
    kernel: Kernel  # on sim, whichever back end it was tuned on: exporting needs no card
    config: Config
    time_us: float
    time_source: str
    study: str


def project_name(kernel: Kernel) -> str:
    """The operator, and the options that are not at their default. It is also a C++ namespace."""
    plain = kernel.operator.case(kernel.case.shape, kernel.case.dtype).defines
    changed = [macro.lower() for macro, value in kernel.case.defines.items() if plain.get(macro) != value]
    return "_".join([kernel.case.operator, *changed])


def _braced(values: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


def _dtype(name: str) -> str:
    return f"k{name.capitalize()}"


def _case(case: Case) -> str:
    axes = _braced([*case.shape, *[1] * (8 - len(case.shape))])
    return _braced([case.item_bytes, case.channel_axis, len(case.shape), axes, _dtype(case.dtype)])


def _variants(winners: Sequence[Winner]) -> list[tuple[str, Config]]:
    """Each winner's build, and for every dtype the builds that the default rule chose at the tuned shapes."""
    wanted = [(winner.kernel.case.dtype, winner.config) for winner in winners]
    wanted += [(dtype, winner.kernel.default) for dtype in DTYPES for winner in winners]
    knobs = winners[0].kernel.knobs
    distinct = {(dtype, tuple(c[name] if knobs[name].define else 0 for name in knobs)) for dtype, c in wanted}
    return [(dtype, dict(zip(knobs, values, strict=True))) for dtype, values in sorted(distinct)]


def project_files(winners: Sequence[Winner]) -> dict[str, str]:
    """All the winners are of one operator, chip and set of options."""
    # In the tuned table's order among equally near ones, so that both choose alike.
    winners = sorted(winners, key=lambda winner: (winner.kernel.case.shape, str(winner.kernel.case)))
    kernel = winners[0].kernel
    operator, case, chip, knobs = kernel.operator, kernel.case, CHIPS[str(kernel.backend.chip)], kernel.knobs
    check = workspace.kernel_file(f"{case.operator}/ascend/check.h")
    if not check.is_file():
        raise InputError(f"{check} is missing. It holds the reference for the exported self-check.")
    copied, variants = copy_sources(kernel), _variants(winners)
    macros = {name: knob.define for name, knob in knobs.items() if knob.define}
    defines = {**case.defines, "BN3DLAB_KNOB_NAMES": ", ".join(knobs)}

    def build(number: int, dtype: str, config: Config) -> str:
        lines = [f"#define DTYPE {dtype}", *(f"#define {macro} {config[name]}" for name, macro in macros.items())]
        return "\n".join([f"namespace variant_{number} {{", *lines, '#include "variant.inc"', "}"])

    fields = {
        "NAME": project_name(kernel),
        "OPERATOR": case.operator,
        "VERSION": __version__,
        "ARCH": chip.arch,
        "CHIP_NAME": chip.name,
        "CHIP": _braced([chip.cores, chip.l2_bytes, chip.ub_bytes, chip.arch.removeprefix("dav-")]),
        "CHANNEL_AXES": _braced(operator.layouts.values()),
        "LAYOUTS": " or ".join(operator.layouts),
        "LOWEST_RANK": operator.ranks[0],
        "HIGHEST_RANK": operator.ranks[-1],
        "MAX_SIZE_RATIO": MAX_SIZE_RATIO,
        "TENSORS": ", ".join([*operator.input_names, *operator.output_names]),
        "SCALARS": ", ".join(name for name, option in operator.options.items() if not option.choices),
        "SCALAR_VALUES": "".join(f"{value!r}, " for value in case.scalars),
        "DEFINES": "\n".join(f"#define {macro} {value}" for macro, value in defines.items()),
        "OPTION_MACROS": ", ".join(f"`{macro}={value}`" for macro, value in case.defines.items()),
        "KNOB_NAMES": defines["BN3DLAB_KNOB_NAMES"],
        "DEFAULT_KNOBS": _braced(knob.default for knob in knobs.values()),
        "COMPILE_TIME_KNOBS": "".join(f"&Knobs::{name}, " for name in macros),
        "WINNERS": "\n".join(
            f"    {{{_case(w.kernel.case)}, {_braced(w.config.values())}}},  // {w.time_us:.1f} us, {w.time_source}"
            for w in winners
        ),
        "WINNER_ROWS": "\n".join(
            f"| {shape_text(w.kernel.case.shape)} {w.kernel.case.dtype} {w.kernel.case.layout} | {w.time_us:.1f} | "
            f"{w.time_source} | {' '.join(f'{name}={value}' for name, value in w.config.items())} |"
            for w in winners
        ),
        "VARIANTS": "\n".join(f"    {{{_dtype(dtype)}, {_braced(config.values())}}}," for dtype, config in variants),
        "BUILDS": "\n\n".join(build(number, *variant) for number, variant in enumerate(variants)),
        "ENTRIES": ", ".join(f"variant_{number}::bn3dlab_launch" for number in range(len(variants))),
        # An include may stand under a condition that is false here.
        "TOOLKIT_INCLUDES": "\n".join(f"#if __has_include({n})\n#include {n}\n#endif" for n in copied.toolkit_includes),
        "UNDEFINES": "\n".join(f"#undef {macro}" for macro in copied.macros),
        "EXAMPLE_SHAPE": _braced(case.shape),
        "EXAMPLE_DTYPE": _dtype(case.dtype),
        "EXAMPLE_RANK": len(case.shape),
        "EXAMPLE_AXIS": case.channel_axis,
    }
    files = {
        template.name: re.sub(r"@([A-Z_]+)@", lambda field: str(fields[field[1]]), read_text(template))
        for template in sorted(_TEMPLATES.glob("[!.]*"))
    }
    return {**files, "check.h": read_text(check), **{f"kernel/{name}": text for name, text in copied.files.items()}}
