"""Advises what would help most. Each rule reads one symptom, and its advice is given if it gains in the model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from bn3dlab.bottleneck.account import COPY_PIPES, PIPES, Account
from bn3dlab.core.case import Config
from bn3dlab.emulator.results import LineUse, Site

_WORTH_SAYING = 0.05  # of the whole time
_LARGE_COPY_BYTES = 8192  # from here on, a copy's set-up and latency are small beside its bytes
_LONG_RUN_BYTES = 512
_WIDE_CALL_SLOTS = 32
_REPEATED = 3  # calls on each core, from which a line counts as being in a loop
_SHOWN_SITES = 3
Rule = Callable[[Account], "Advice | None"]


@dataclass(frozen=True)
class Retimed:
    """Holds the modelled time of the kernel with one knob changed."""

    knob: str
    value: object
    config: Config
    time_us: float
    gain: float  # the time before over the time after
    checked: bool  # its values passed `check`; False if the case was too large for that
    also: Config = field(default_factory=dict)  # what must change with it, for it to fit

    @property
    def change(self) -> str:
        return " with ".join(f"{name}={value}" for name, value in {self.knob: self.value, **self.also}.items())


@dataclass(frozen=True)
class Advice:
    kind: str
    text: str
    at_most_us: float  # an estimate from the account, of what it could save by itself
    lines: Sequence[Site] = ()
    retimed: Retimed | None = None
    time_us: float | None = None  # modelled, with the launch's steps changed as the text says


def _sites(uses: Sequence[LineUse]) -> list[Site]:
    return [use.site for use in uses[:_SHOWN_SITES]]


def _slack_us(account: Account, *others: str) -> float:
    """Returns the time that can go before the memory or one of the other pipes is the limit."""
    return account.running_us - max(account.memory_us, *map(account.slowest_busy_us, others))


def _in_loops(account: Account, pipes: Sequence[str]) -> list[LineUse]:
    return [use for use in account.lines if use.pipe in pipes and use.instructions >= _REPEATED * account.cores]


def _spare_buffer_bytes(account: Account) -> int:
    copies = [use for use in account.lines if use.bytes and use.instructions > account.cores]
    return max(account.longest.single_bytes, sum(use.bytes // use.instructions for use in copies))


def _free_bytes(account: Account) -> int:
    return int(account.constants["ub_bytes"]) - account.longest.ub_bytes


def second_buffer(account: Account) -> Advice | None:
    """Advises a spare buffer, with which either the loads never wait or the pipe that they feed never does."""
    loads = [(use.bytes, use.instructions) for use in account.lines if use.pipe == "MTE2"]
    if (tiles := max(loads, default=(0, 0))[1] / account.cores) <= 1:
        return None
    held = [wait for wait in account.waits if wait.pipe == "MTE2" and wait.on_pipe != "cores"]
    # However many buffers there are, the first tile must fill the pipeline and the last must drain it.
    filling = sum(sorted(map(account.busy_us, ("MTE2", "V", "MTE3")))[:2]) / tiles
    loss = min(sum(wait.time_us for wait in held), _slack_us(account, *PIPES) - filling)
    sites = dict.fromkeys(wait.at for wait in held if wait.time_us >= held[0].time_us / 5)
    text = "The loads wait for the work on the tile before, so the pipes take turns. Give each queue one more buffer."
    return Advice("second_buffer", text, loss, [*sites][:_SHOWN_SITES])


def larger_copies(account: Account) -> Advice | None:
    small = [
        use
        for use in account.lines
        if use.pipe in COPY_PIPES
        and use.runs >= _REPEATED * account.cores
        and use.bytes < max(_LARGE_COPY_BYTES * use.instructions, _LONG_RUN_BYTES * use.runs)
    ]
    if not small:
        return None
    first = small[0]
    runs = f", in runs of {first.bytes // first.runs:,} B" if first.runs > first.instructions else ""
    text = (
        f"A copy moves only {first.bytes // first.instructions:,} B{runs}, and each pays its set-up and latency. "
        f"Move {_LARGE_COPY_BYTES // 1024} KiB at a time, or as much as UB holds, in runs of at least "
        f"{_LONG_RUN_BYTES} B. The buffers must grow with the copies."
    )
    # Short runs waste bandwidth too. Fewer tiles also spare S its queue calls, but not its work on elements.
    memory = account.memory_roof_us if first.bytes < _LONG_RUN_BYTES * first.runs else account.memory_us
    floor = max(memory, account.slowest_busy_us("V"), sum(use.busy_us for use in _in_loops(account, ["S"])))
    overhead = sum(use.busy_us - use.bytes / account.cores / account.core_bytes_per_us for use in small)
    return Advice("larger_copies", text, min(overhead, account.running_us - floor), _sites(small))


def _wasted(account: Account) -> list[LineUse]:
    wasteful = [use for use in account.lines if use.pipe in COPY_PIPES and use.moved > 1.05 * use.bytes]
    return sorted(wasteful, key=lambda use: use.bytes - use.moved)


def alignment(account: Account) -> Advice | None:
    sector, line = (int(account.constants[name]) for name in ("sector_bytes", "line_bytes"))
    # A run that is shorter than a sector is a small copy, wherever it starts.
    if not (wasteful := [use for use in _wasted(account) if use.bytes >= sector * use.runs]):
        return None
    waste = sum(use.moved for use in wasteful) / sum(use.bytes for use in wasteful) - 1
    text = (
        f"Runs that straddle the memory's lines cost as much as {waste:.0%} more bytes. "
        f"Start each at a multiple of {line} B in GM, and make its length a multiple of {sector} B."
    )
    room = account.running_us - max(account.slowest_busy_us("V"), account.slowest_busy_us("S"))
    return Advice("alignment", text, min(room, sum(use.busy_us for use in wasteful)), _sites(wasteful))


def fewer_calls(account: Account) -> Advice | None:
    calls = sum(launch.pipes["V"].instructions for launch in account.launches)
    if not (uses := _in_loops(account, ["V"])) or account.vector_slots >= _WIDE_CALL_SLOTS * calls:
        return None
    if account.bottleneck == "memory" and max(map(account.slowest_busy_us, ("V", "S"))) < account.running_us / 2:
        return None  # the calls pass while the copies do
    arithmetic = account.vector_roof_us * account.constants["cores"] / account.cores
    text = (
        f"Each core makes {calls // account.cores:,} vector calls, of {account.vector_slots / calls:.1f} issue slots "
        "on average, so their start-up outweighs their work. Make a quarter as many: widen or fuse them."
    )
    issuing = sum(use.busy_us for use in account.lines if use.pipe == "S" and use.site in {own.site for own in uses})
    overhead = max(account.busy_us("V"), issuing) - arithmetic
    return Advice("fewer_calls", text, min(overhead, account.running_us - account.memory_us), _sites(uses))


def less_scalar_work(account: Account) -> Advice | None:
    # A line that only issues has no instructions of its own, and holds the arithmetic before it.
    if not (uses := _in_loops(account, ["S"])) and account.bottleneck == "scalar":
        uses = [use for use in account.lines if use.pipe == "S"]
    if not uses:
        return None
    text = (
        "The scalar unit takes one element at a time, and holds up all that it issues. Leave it an eighth of this "
        "work: do the rest in vector calls, or before the loop."
    )
    loss = min(sum(use.busy_us for use in uses), _slack_us(account, "V"))
    return Advice("less_scalar_work", text, loss, _sites(uses))


def less_arithmetic(account: Account) -> Advice | None:
    if account.bottleneck != "vector":
        return None
    text = (
        "The vector unit is the limit. Take a quarter off its work: fuse instructions, and multiply where you divide."
    )
    uses = [use for use in account.lines if use.pipe == "V"]
    return Advice("less_arithmetic", text, min(uses[0].busy_us, _slack_us(account, "S")), _sites(uses))


def balance(account: Account) -> Advice | None:
    ends = account.longest.finish_us
    text = (
        f"Core {ends.index(max(ends))} ends at {max(ends):.1f} µs, and core {ends.index(min(ends))} at "
        f"{min(ends):.1f}. Share the work evenly, in smaller tiles if need be."
    )
    return Advice("balance", text, min(account.uneven_us, account.running_us - account.bandwidth_us))


def more_cores(account: Account) -> Advice | None:
    if account.idle_cores <= 0 or account.bottleneck == "launch":
        return None
    every = account.cores + account.idle_cores
    running = account.longest.time_us - account.longest.fixed_us
    spread = account.idle_cores * (running / every - account.constants["launch_us_per_core"])
    text = f"It runs on {account.cores} of the chip's {every} vector cores. Share the tiles among more blocks."
    return Advice("more_cores", text, min(spread, account.running_us - account.bandwidth_us))


def fewer_launches(account: Account) -> Advice | None:
    if (count := len(account.launches)) > 1:
        text = f"Each of the {count} launches pays its fixed cost. Merge them."
        return Advice("fewer_launches", text, account.fixed_us - account.longest.fixed_us)
    if account.bottleneck != "launch":
        return None
    text = "There is too little work for a launch of its own. Fuse it into a neighbouring kernel, or batch the calls."
    return Advice("fewer_launches", text, account.fixed_us)


def fewer_cores(account: Account) -> Advice | None:
    """Only a run with fewer blocks shows whether their start outweighs their share of the work."""
    text = f"Starting {account.cores} cores costs more than they save. Launch fewer blocks."
    return Advice("fewer_cores", text, account.starting_us)


def _count(account: Account, pipes: Sequence[str]) -> int:
    return sum(use.instructions for use in account.lines if use.pipe in pipes)


def _waste(account: Account) -> float:
    return sum(use.moved - use.bytes for use in _wasted(account))


def _fell(before: float, after: float) -> bool:
    return after < 0.8 * before


def _only_overlaps_more(old: Account, new: Account) -> bool:
    """Returns whether the same work waits less. A buffer changes only when things happen."""
    is_same_work = _count(old, PIPES) == _count(new, PIPES) or (
        old.longest.single_bytes > 0 == new.longest.single_bytes
    )
    return is_same_work and old.cores == new.cores and _fell(_slack_us(old, *PIPES), _slack_us(new, *PIPES))


# Each rule, and how two runs show that it was followed. A knob's name says nothing of what it does.
_RULES: dict[Rule, Callable[[Account, Account], bool]] = {
    second_buffer: _only_overlaps_more,
    larger_copies: lambda old, new: _fell(_count(old, COPY_PIPES), _count(new, COPY_PIPES)),
    alignment: lambda old, new: _fell(_waste(old), _waste(new)),
    fewer_calls: lambda old, new: _fell(_count(old, ["V"]), _count(new, ["V"])),
    less_scalar_work: lambda old, new: _fell(_count(old, ["S"]), _count(new, ["S"])),
    less_arithmetic: lambda old, new: _fell(old.vector_slots, new.vector_slots),
    balance: lambda old, new: _fell(old.uneven_us / old.running_us, new.uneven_us / new.running_us),
    more_cores: lambda old, new: new.cores > old.cores,
    fewer_cores: lambda old, new: new.cores < old.cores,
    fewer_launches: lambda old, new: len(new.launches) < len(old.launches),
}


def _symptoms(account: Account, rules: Iterable[Rule]) -> list[Advice]:
    """Returns the rules' advice, however slight, the gravest first. Arithmetic comes last: it may well be needed."""
    found = (advice for rule in rules if (advice := rule(account)))
    return sorted(found, key=lambda advice: (advice.kind == "less_arithmetic", -advice.at_most_us))


def advise(account: Account) -> tuple[list[Advice], list[str]]:
    """Returns the advice that gains in the model and fits, the best first, and notes on what does not fit."""
    found, notes = [], []
    for advice in _symptoms(account, _RULES):
        # A launch that is merged into another loses just its fixed cost.
        is_merged = advice.kind == "fewer_launches"
        saved = advice.at_most_us if is_merged else account.time_us - account.what_if_us(advice.kind)
        if min(saved, advice.at_most_us) < _WORTH_SAYING * account.time_us:
            continue
        if advice.kind == "second_buffer":
            needed, free = _spare_buffer_bytes(account), _free_bytes(account)
            if needed > free:
                notes.append(
                    f"More buffers do not fit beside these tiles: they need {needed:,} B, and UB has {free:,} left."
                )
                continue
            advice = replace(advice, text=f"{advice.text} That takes {needed:,} B of the {free:,} that UB has left.")
        found.append(replace(advice, time_us=account.time_us - min(saved, advice.at_most_us)))
    return sorted(found, key=lambda advice: (advice.kind == "less_arithmetic", advice.time_us)), notes


def followed(before: Account, after: Account) -> set[str]:
    """Returns the kinds of advice that another run has followed, whether or not it is faster."""
    return {rule.__name__ for rule, shows in _RULES.items() if shows(before, after)}


def wants_other_tiles(account: Account) -> bool:
    """Returns whether it has a symptom that the size or the number of its buffers may cure."""
    symptoms = _symptoms(account, (second_buffer, larger_copies, fewer_calls, balance))
    return any(advice.at_most_us >= _WORTH_SAYING * account.time_us for advice in symptoms)


def cured(before: Account, after: Account) -> list[Advice]:
    """Returns the advice that a faster run has followed: each symptom that has shrunk enough to explain its gain."""
    rules = [rule for rule, shows in _RULES.items() if shows(before, after)]
    left = {advice.kind: max(0, advice.at_most_us) for advice in _symptoms(after, rules)}
    least = (before.time_us - after.time_us) / 4
    return [advice for advice in _symptoms(before, rules) if advice.at_most_us - left.get(advice.kind, 0) >= least]
