"""A configuration's time in the final rounds, and when one such time beats another."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bn3dlab.core.case import Config, config_text
from bn3dlab.core.timing import median_interval

# A gain below this is within what code placement and page colouring do from one process to the next.
_LEAST_GAIN = 1.01


@dataclass(frozen=True)
class Retimed:
    """A configuration's time from the final, interleaved rounds. It has none if it failed its trial."""

    config: Config
    samples_us: list[float]
    tried_as: Config | None = None  # the trial, where knobs that had no effect were then set back to their defaults
    likely_us: list[float] = field(default_factory=list)  # around a modelled time, by the model's known error
    plausible_us: list[float] = field(default_factory=list)  # under each plausible set of the model's constants
    # Quoted whole, since Python 3.10 does not resolve a quoted name inside list[...] when a study is read.
    parts: "list[Retimed]" = field(default_factory=list)  # each case's own, in a joint sweep

    @property
    def time_us(self) -> float | None:
        return float(np.median(self.samples_us)) if self.samples_us else None

    @property
    def spread_us(self) -> list[float] | None:
        """The first and third quartiles."""
        return [float(q) for q in np.percentile(self.samples_us, [25, 75])] if self.samples_us else None

    @property
    def interval_us(self) -> list[float] | None:
        """The median's 95% interval, or where a card's time is likely to lie for a modelled one."""
        return self.likely_us or (list(median_interval(self.samples_us)) if self.samples_us else None)

    def to_dict(self) -> dict[str, Any]:
        return {
            "time_us": self.time_us,
            "interval_us": self.interval_us,
            "spread_us": self.spread_us,
            "config": self.config,
            "samples_us": self.samples_us,
            **({"plausible_us": self.plausible_us} if self.plausible_us else {}),
        }

    def __str__(self) -> str:
        if self.interval_us is None:
            return f"failed its trial  {self.config}"
        kind = "likely" if self.likely_us else "95% interval" if len(self.samples_us) > 1 else ""
        spread = " ({} {:.1f} to {:.1f})".format(kind, *self.interval_us) if kind else ""
        return f"{self.time_us:.1f} µs{spread}  {config_text(self.config)}".rstrip()


def speedup(challenger: Retimed, default: Retimed) -> tuple[float, float, float]:
    """The median of the ratios round by round, and its 95% interval or its range over the plausible constants."""
    ratios = [slow / fast for slow, fast in zip(default.samples_us, challenger.samples_us, strict=True)]
    ends = [*median_interval(ratios)]
    ends += [slow / fast for slow, fast in zip(default.plausible_us, challenger.plausible_us, strict=False)]
    return float(np.median(ratios)), min(ends), max(ends)


def beats(challenger: Retimed, other: Retimed) -> bool:
    """Releases whose modelled times had no interval counted any gain, and their studies are read as they were."""
    is_bare = len(other.samples_us) == 1 and not other.likely_us
    return speedup(challenger, other)[1] > (1 + 1e-9 if is_bare else _LEAST_GAIN)


def comparison(best: Retimed, other: Retimed, name: str, subject: str = "The winner") -> list[str]:
    if not other.samples_us:
        return []
    ratio, low, high = speedup(best, other)
    interval = f" (95% interval {low:.2f} to {high:.2f})" if len(best.samples_us) > 1 else ""
    if best.plausible_us and other.plausible_us:
        interval = f" ({low:.3f} to {high:.3f} over the model's plausible constants)"
    return [f"{subject} is {ratio:.2f}×{interval} as fast as {name}."]
