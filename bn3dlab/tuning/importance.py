"""Each knob's share in what sets the fast trials apart."""

from collections.abc import Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution

from bn3dlab.core.case import Config
from bn3dlab.tuning.store.storage import quiet

Timed = Sequence[tuple[Config, float]]


def _idle(timed: Timed, names: Sequence[str], noise: float) -> list[str]:
    """The knobs that are seen to do nothing: trials that differ in these alone always take the same time."""
    idle: list[str] = []
    for name in names:
        others = [other for other in names if other not in (*idle, name)]
        groups: dict[tuple[object, ...], list[tuple[Config, float]]] = {}
        for config, time_us in timed:
            groups.setdefault(tuple(config[other] for other in others), []).append((config, time_us))
        steady = all(
            max(t for _, t in group) <= min(t for _, t in group) * (1 + noise + 1e-9) for group in groups.values()
        )
        # Without noise, two equal times are evidence whatever else differs.
        alike = (
            list(groups.values())
            if noise
            else [[pair for pair in timed if pair[1] == t] for t in {t for _, t in timed}]
        )
        if steady and any(len({config[name] for config, _ in group}) > 1 for group in alike):
            idle.append(name)
    return idle


def importance(timed: Timed, baseline: Config | None, noise: float) -> dict[str, float]:
    """`noise` is the share by which two times may differ for no reason."""
    if len(timed) < 4:
        return {}
    # The baseline sets every knob, also those that the search has pinned since they do nothing here.
    names = [name for name in timed[0][0] if len({config[name] for config, _ in timed if config != baseline}) > 1]
    idle = dict.fromkeys(_idle(timed, names, noise), 0.0)
    varied: dict[str, BaseDistribution] = {
        name: CategoricalDistribution(list(dict.fromkeys(config[name] for config, _ in timed)))
        for name in names
        if name not in idle
    }
    if not varied:
        return idle
    with quiet():
        study = optuna.create_study()
        for config, time_us in timed:
            params = {name: config[name] for name in varied}
            study.add_trial(optuna.trial.create_trial(params=params, distributions=varied, value=time_us))
        # The fastest third: the default tenth is only three trials of a short sweep.
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=1 / 3)
        shares = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return {name: float(share) for name, share in shares.items()} | idle
