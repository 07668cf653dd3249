"""One operator's kernel folder, for one case on one back end: its knobs, its tiling function, its variants."""

import ctypes
import itertools
import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from bn3dlab.backends.base import Backend, Buffer, Launch, Variant
from bn3dlab.core import workspace
from bn3dlab.core.case import Case, Config
from bn3dlab.core.errors import BackendError, Infeasible, InputError, InputTypeError, unknown
from bn3dlab.operators.knobs import read_knobs
from bn3dlab.toolchain import build

if TYPE_CHECKING:
    from bn3dlab.operators.base import Operator

MAX_COMBINATIONS = 1_000_000
_REASON_BYTES = 256  # Refusal in runtime/abi.h
_DTYPE_NUMBERS = {"fp32": 0, "fp16": 1, "bf16": 27}  # Case in runtime/abi.h
_SAY = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)


def pack(numbers: Iterable[int]) -> bytes:
    values = list(numbers)
    return struct.pack(f"{len(values)}q", *values)


class Kernel:
    def __init__(self, operator: "Operator", case: Case, backend: Backend, notes: Sequence[str] = ()) -> None:
        self.operator, self.case, self.backend = operator, case, backend
        self.notes = list(notes)  # for the user, on why this back end was chosen
        self.source = workspace.kernel_file(f"{case.operator}/{backend.folder}/{backend.source}")
        folder = self.source.parent
        if not folder.is_dir():
            raise BackendError(f"{case.operator} has no kernel for the {backend.name} back end.")
        entry = workspace.kernel_file("runtime/tiling_entry.cpp")
        self.sources = build.read_sources([self.source, folder / "knobs.toml", entry, *backend.runtime_sources], folder)
        self.knobs, chips = read_knobs(folder / "knobs.toml", backend.cores)
        if chips and backend.chip not in chips:
            raise BackendError(f"The kernel of {case.operator} does not support {backend.chip}, only {chips}.")
        self._defines = {**case.defines, "BN3DLAB_KNOB_NAMES": ",".join(self.knobs)}
        self._library = build.load(backend.host_compiler, entry, self._defines, folder)
        axes = (*case.shape, *[1] * (8 - len(case.shape)))
        self._problem = (
            pack([case.item_bytes, case.channel_axis, len(case.shape), *axes, _DTYPE_NUMBERS[case.dtype]]),
            pack([backend.cores, backend.cache_bytes, backend.ub_bytes, backend.arch]),
        )
        values = (ctypes.c_int64 * len(self.knobs))(*(knob.default for knob in self.knobs.values()))
        self._library.bn3dlab_default_knobs(*self._problem, values)
        self.default: Config = dict(zip(self.knobs, values, strict=True))
        # A named configuration that every sweep reports beside its winner.
        self.baseline: Config | None = None
        self.baseline_label = ""
        if rule := getattr(self._library, "bn3dlab_baseline_knobs", None):
            rule.restype = ctypes.c_char_p
            self.baseline_label = rule(*self._problem, values).decode()
            self.baseline = dict(zip(self.knobs, values, strict=True))
        self._named = [self.default, *filter(None, [self.baseline])]
        # What a search tries. The two rules may have chosen values that are not listed.
        self.values = {
            name: sorted(
                {config[name] for config in self._named}.union(
                    knob.values if knob.modelled or backend.time_source == "measured" else ()
                )
            )
            for name, knob in self.knobs.items()
        }

    def identity(self) -> dict[str, Any]:
        """All that shapes this kernel's times, beside the case and the configuration."""
        return {"backend": self.backend.name, **self.backend.identity(), "sources": self.sources.digests}

    def complete(self, config: Mapping[str, Any] | str | None) -> Config:
        """Check the given knobs, and take the others from the default rule."""
        if isinstance(config, str):
            named = {"default": self.default, **({"baseline": self.baseline} if self.baseline else {})}
            if config not in named:
                raise unknown(f"name of a config on {self.backend.name}:", config, named)
            return dict(named[config])
        if config is not None and not isinstance(config, Mapping):
            raise InputTypeError(f"config must be a mapping of knobs to whole numbers, not {config!r}.")
        complete = dict(self.default)
        for name, value in (config or {}).items():
            if name not in self.knobs:
                raise unknown("knob in config:", name, self.knobs)
            complete[name] = self.knobs[name].check(value)
        return complete

    def tiling(self, config: Config) -> bytes:
        tiling = ctypes.create_string_buffer(self._library.bn3dlab_tiling_bytes())
        reason = ctypes.create_string_buffer(_REASON_BYTES)
        self._library.bn3dlab_make_tiling(*self._problem, pack(config[name] for name in self.knobs), tiling, reason)
        if reason.value:
            raise Infeasible(f"{self.case} does not fit {config}: {reason.value.decode(errors='replace')}")
        return tiling.raw

    def describe(self, config: Config) -> dict[str, int]:
        figures: dict[str, int] = {}
        if describe := getattr(self._library, "bn3dlab_describe", None):
            describe(self.tiling(config), _SAY(lambda name, value: figures.update({name.decode(): value})))
        return figures

    def workspace_bytes(self, config: Config) -> int:
        if not (size := getattr(self._library, "bn3dlab_workspace_bytes", None)):
            return 0
        size.restype = ctypes.c_int64
        return int(size(self.tiling(config)))

    def launcher(self, config: Config) -> Launch:
        return self.backend.launcher(self.variant(config))

    def variant(self, config: Config) -> Variant:
        tiling = self.tiling(config)
        defines = {**self._defines, "DTYPE": self.case.dtype, **self._knob_defines(config)}
        operator, case = self.operator, self.case
        named = zip(
            [*operator.input_names, *operator.output_names], operator.inputs(case) + operator.outputs(case), strict=True
        )
        buffers = [Buffer(name, spec.nbytes, n >= len(operator.input_names)) for n, (name, spec) in enumerate(named)]
        return Variant(case, self.source, defines, tiling, buffers, self.workspace_bytes(config))

    def space(self) -> list[Config]:
        """The legal configurations, the default and the baseline first.

        Those that give the same variant and the same tiling count once, which pins each knob that has no effect on
        this case to its default.
        """
        count = math.prod(map(len, self.values.values()))
        if count > MAX_COMBINATIONS:
            raise InputError(f"The knobs have {count:,} combinations; the limit is {MAX_COMBINATIONS:,}. List fewer.")
        axes = [sorted(values, key=self.default[name].__ne__) for name, values in self.values.items()]
        distinct: dict[object, Config] = {}
        listed = (dict(zip(self.knobs, point, strict=True)) for point in itertools.product(*axes))
        for config in itertools.chain(self._named, listed):
            try:
                distinct.setdefault((self.tiling(config), *self._knob_defines(config).values()), config)
            except Infeasible:
                continue
        if not distinct:
            self.tiling(self.default)  # raises, with the reason
        return list(distinct.values())

    def _knob_defines(self, config: Config) -> dict[str, str]:
        return {knob.define: str(config[name]) for name, knob in self.knobs.items() if knob.define}
