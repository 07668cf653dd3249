"""Says which of a kernel's sources have changed since a result was stored."""

from collections.abc import Mapping
from functools import cache

from bn3dlab.core import workspace

_OURS = ("emulator/", "runtime/")  # a winner stays right for its kernel when only these change


@cache
def _relaid() -> dict[str, str]:
    return dict(workspace.read_toml(workspace.SHIPPED / "kernels/runtime/relaid.toml", 1)["digests"])


def of_the_kernel(sources: Mapping[str, str]) -> dict[str, str]:
    return {name: _relaid().get(digest, digest) for name, digest in sources.items() if not name.startswith(_OURS)}


def changed(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A file that is only now among them came with an edit to another, or is one that earlier releases left out.

    A file that has only moved has not changed.
    """
    before, after = of_the_kernel(then), of_the_kernel(now)
    return [name for name in sorted(before) if before[name] not in ([after[name]] if name in after else after.values())]
