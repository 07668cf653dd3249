"""The user's own kernel: a plain AscendC file, its inputs, its golden and its launch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from bn3dlab.calls.untyped import call
from bn3dlab.core.case import DTYPES, OTHER_DTYPES, Case, Config, parse_dtype, parse_shape
from bn3dlab.core.errors import DefinitionError, InputError
from bn3dlab.emulator import CHIPS
from bn3dlab.operators import Option, choose, loader
from bn3dlab.operators.base import STANDARDS
from bn3dlab.own_kernel import defining
from bn3dlab.own_kernel.definition import Definition
from bn3dlab.own_kernel.launch_tiler import Program
from bn3dlab.own_kernel.tolerance import Bound, Tolerance
from bn3dlab.workspace import PathLike


class Kernel(Definition):
    """An operator of your own. It goes wherever an operator's name does, and can be called on arrays.

    `source` is plain AscendC, and `entry` its __global__ function. A relative path starts at op.py's folder, else at
    the current one.

    `inputs(case, rng)` returns the arrays by name. `golden` gets those and the options by name, floats as float64, and
    returns the outputs by name; one with an input's name is updated in place. `launch(case, config)` returns "blocks"
    and "arguments", in which a string names a tensor and a dict fills a struct. It may add "workspace" (bytes),
    "tiling_key", "defines" and "struct", or return a list of launches, each with an "entry". A ValueError from it makes
    a configuration infeasible.

    `knobs` lists the values to search, the default first; a knob in capitals is also a macro. `options` gives each
    option's default, or a list of words. `outputs` gives the dtypes of those that do not have the case's. With no
    `rtol`, `atol` or `standard`, the limit is found from the golden. `shapes` and `dtypes` are the cases of `bench`,
    and the last shape and the first dtype are the defaults. `peers` are functions like the golden, for `bench` to time.
    """

    def __init__(
        self,
        name: str,
        source: PathLike,
        entry: str | None = None,
        *,
        inputs: Callable[[Case, np.random.Generator], Mapping[str, Any]],
        golden: Callable[..., Mapping[str, Any]],
        launch: Callable[[Case, Config], Any],
        knobs: Mapping[str, Iterable[Any]] | None = None,
        options: Mapping[str, Any] | None = None,
        outputs: Mapping[str, Any] | None = None,
        rtol: Bound = None,
        atol: Bound = None,
        standard: str | None = None,
        shapes: Sequence[Any] = (),
        dtypes: Sequence[Any] = (),
        chips: Sequence[str] = (),
        include: Sequence[PathLike] = (),
        auto_sync: bool = True,
        peers: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        super().__init__()
        try:
            self.name = defining.identifier("The name", name)
            self.peer_functions = defining.mapping("peers", peers)
            for what, function in {"inputs": inputs, "golden": golden, "launch": launch, **self.peer_functions}.items():
                if not callable(function):
                    raise InputError(f"{what} must be a function, not {function!r:.60}.")
            self.draw, self.golden = inputs, golden
            folders = [defining.locate(folder, is_folder=True) for folder in defining.listed("include", include)]
            listed = {knob: defining.knob(knob, values) for knob, values in defining.mapping("knobs", knobs).items()}
            self.program = Program(defining.locate(source), entry, launch, listed, folders, bool(auto_sync))
            self.options = {
                option: _option(option, given) for option, given in defining.mapping("options", options).items()
            }
            known = (*DTYPES, *OTHER_DTYPES)
            self.output_dtypes = {
                key: parse_dtype(dtype, known) for key, dtype in defining.mapping("outputs", outputs).items()
            }
            self.tolerance = Tolerance(
                rtol, atol, None if standard is None else choose("standard", standard, STANDARDS)
            )
            self.bench_shapes = tuple(parse_shape(shape) for shape in defining.listed("shapes", shapes))
            self.default_shape = self.bench_shapes[-1] if self.bench_shapes else None
            self._listed_dtypes = [parse_dtype(dtype, known) for dtype in defining.listed("dtypes", dtypes)]
            self.dtypes = self._listed_dtypes or known
            self.chips = [choose("chip", chip, list(CHIPS)) for chip in defining.listed("chips", chips)]
        except InputError as error:
            raise DefinitionError(f"In the definition of {name}: {error}") from None
        if defining.op_folder() is None:
            loader.defined[name] = self

    @property
    def bench_dtypes(self) -> Sequence[str]:
        return self._listed_dtypes or self.dtypes[:1]

    def __call__(self, *tensors: Any, **keywords: Any) -> Any:
        """Runs the kernel on arrays or tensors, by position or name. Returns its output, or a named tuple of them.

        Takes the options, `backend`, `chip`, `config` and `out`; and `shape`, if no input has the case's.
        """
        return call(self, *tensors, **keywords)

    def __repr__(self) -> str:
        knobs = ", ".join(self.program.knobs) or "none"
        return f"Kernel {self.name}: {self.program.source.name}; knobs: {knobs}"


def _option(name: Any, given: Any) -> Option:
    if defining.identifier("An option's name", name) in defining.TAKEN:
        raise InputError(f"An option cannot be called {name}, which bn3dlab's own commands use.")
    if isinstance(given, Option):
        return given
    if isinstance(given, list | tuple) and given and all(isinstance(word, str) for word in given):
        return Option(given[0], choices=tuple(given))
    if not isinstance(given, int | float | str | np.number):
        raise InputError(f"The option {name} needs a number, a bool, a word or a list of words, not {given!r:.60}.")
    return Option(given.item() if isinstance(given, np.number) else given)
