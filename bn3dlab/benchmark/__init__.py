"""`bench`, which times an operator or our BatchNorm3d layer."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from bn3dlab import operators, workspace
from bn3dlab.benchmark.operator_bench import Benchmark, bench_operator, list_cases
from bn3dlab.core import tensors
from bn3dlab.core.errors import BackendError, InputError, whole_number
from bn3dlab.core.journal import recorded

__all__ = ["Benchmark", "bench"]
_LAYER, _LAST_STEP = "BatchNorm3d", "bn3d_training_reduce_grad"


@recorded(lambda benchmark: "\n".join(benchmark.identity.get("faults", [])))
def bench(
    operator: Any = _LAST_STEP,
    *,
    shapes: Sequence[Any] | None = None,
    dtypes: Sequence[Any] | None = None,
    layouts: Sequence[str] | None = None,
    backend: str = "auto",
    chip: str | None = None,
    trials: int | None = None,
    rounds: int = 15,
    seed: int = 0,
    results: workspace.PathLike | None = None,
    peers: bool = True,
    progress: bool = True,
    **options: Any,
) -> Benchmark:
    """Tune each case up to `trials` (40), then time it beside the others. None takes all the standard ones.

    `shapes` are in the operator's default layout, (N, C, D, H, W); the channel axis is moved for other layouts.
    The operator "BatchNorm3d" times our module beside torch's, on the host; it tunes only if `trials` is given.
    """
    rounds = whole_number("rounds", rounds, 1)
    if str(getattr(operator, "__name__", operator)).lower() == _LAYER.lower():
        plain = backend in ("auto", "cpu") and (chip, results, peers) == (None, None, True)
        if not plain or options.keys() - {"arithmetic"}:
            raise InputError(
                f"{_LAYER} is timed on cpu beside torch. It takes cases, arithmetic, trials, rounds and seed."
            )
        cases = list_cases(operators.find(_LAST_STEP), shapes, dtypes, layouts, {"arithmetic": "folded", **options})
        # With 4 KiB pages, the faults on a fresh result take longer than the arithmetic. torch reads this once.
        if "torch" not in sys.modules:
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        if tensors.load_torch() is None:
            raise BackendError(f"Timing {_LAYER} needs torch: pip install 'bn3dlab[torch]'")
        from bn3dlab.benchmark.layer_bench import bench_layer

        return bench_layer(cases, trials, rounds, seed, progress)
    operator = operators.find(operator)
    return bench_operator(
        operator,
        list_cases(operator, shapes, dtypes, layouts, {**operator.bench_options, **options}),
        backend=backend,
        chip=chip,
        trials=40 if trials is None else trials,
        rounds=rounds,
        seed=seed,
        results=results,
        peers=peers,
        progress=progress,
    )
