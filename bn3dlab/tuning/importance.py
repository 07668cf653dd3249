"""Each knob's share in what sets the fast trials apart."""

from collections.abc import Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution

from bn3dlab.core.case import Config
from bn3dlab.tuning.storage import quiet


def importance(timed: Sequence[tuple[Config, float]]) -> dict[str, float]:
    if len(timed) < 4:
        return {}
    seen = {name: list(dict.fromkeys(config[name] for config, _ in timed)) for name in timed[0][0]}
    varied: dict[str, BaseDistribution] = {n: CategoricalDistribution(v) for n, v in seen.items() if len(v) > 1}
    with quiet():
        study = optuna.create_study()
        for config, time_us in timed:
            params = {name: config[name] for name in varied}
            study.add_trial(optuna.trial.create_trial(params=params, distributions=varied, value=time_us))
        # The fastest third: the default tenth is only three trials of a short sweep.
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=1 / 3)
        shares = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return {name: float(share) for name, share in shares.items()}
