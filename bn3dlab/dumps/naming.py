"""Says which of a dump's entries is which of an operator's tensors, and what is left over."""

import math
import re
from collections.abc import Collection, Mapping

from bn3dlab.core.errors import InputError
from bn3dlab.dumps.formats import Entry
from bn3dlab.operators.base import Spec

# Each is for a name in lower case.
REFERENCE = re.compile(r"golden|(?<!un)expect|truth|(?<![a-z])(gold|gt|ref(erence)?s?)(?![a-z])")
RESULT = re.compile(r"(?<![a-z])(out(put)?s?|results?|actual|npu)[\d_]*(\.|$)")
_KERNELS = re.compile(r"(?<![a-z])(npu|card|device|kernel|actual|vs|and)(?![a-z])")
_OTHER_SPELLING = {"eps": "epsilon", "epsilon": "eps"}


def is_reference(name: str) -> bool:
    """npu_vs_ref may be either side's."""
    return bool(REFERENCE.search(name.lower()) and not _KERNELS.search(name.lower()))


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def _key(name: str) -> str:
    """diff_scale, DiffScale and input_diff_scale are one name."""
    return _plain(re.sub(r"^(in|out)put[_-]", "", name.strip().lower()))


def _side(entry: Entry, name: str) -> str | None:
    prefix = re.match(r"(input|output)[_-]", entry.name.strip().lower())
    return prefix[1] if prefix and _plain(entry.name) != _plain(name) else entry.side


def _only(name: str, matches: list[Entry]) -> Entry | None:
    if len(matches) > 1:
        raise InputError(f"{name} is in the dump twice: as {matches[0].where} and as {matches[1].where}.")
    return matches[0] if matches else None


def _nearest(matches: list[Entry]) -> list[Entry]:
    return [entry for entry in matches if not entry.aside] or matches


def _named(entries: list[Entry], name: str, names: Collection[str] = ()) -> list[Entry]:
    """`names` are all of the operator's, which may differ as little as input_scale and output_scale."""
    rivals = [other for other in names if other != name and _key(other) == _key(name)]
    spellings = (name, f"input_{name}", f"output_{name}")
    return [
        entry
        for entry in entries
        if (_key(entry.name) == _key(name) and not rivals) or (entry.name in spellings and entry.name not in rivals)
    ]


def setting(entries: list[Entry], name: str, names: Collection[str]) -> Entry | None:
    other = _OTHER_SPELLING.get(name, name)
    return _only(name, _nearest(_named(entries, name) + ([] if other in names else _named(entries, other))))


def find(entries: list[Entry], side: str, names: Collection[str], opposite: Collection[str]) -> dict[str, Entry]:
    """The entries of the inputs or of the outputs. A name that is on both sides is updated in place."""
    found = {}
    for position, name in enumerate(names):
        matches = _named(entries, name, [*names, *opposite])
        if name in opposite:
            matches = [entry for entry in matches if (_side(entry, name) or "input") == side]
        matches += [entry for entry in entries if (entry.side, entry.position) == (side, position)]
        # Of two outputs, the one that we passed over might be the wrong one.
        if entry := _only(name, _nearest(matches) if side == "input" else matches):
            found[name] = entry
    return found


def _has_size(entry: Entry, spec: Spec) -> bool:
    try:
        return entry.load().size == (spec.nbytes if entry.raw else math.prod(spec.shape))
    except InputError:
        return entry.nbytes == spec.nbytes


def _suspicion(entry: Entry, lacking: Mapping[str, Spec]) -> str | None:
    """Why it may be one of the missing outputs."""
    for name in lacking:
        if _key(entry.name.partition(".")[0]) == _key(name):
            return f"has the name of {name}"
    if entry.text:
        return None
    try:
        array = entry.load()
    except InputError as error:
        return f"cannot be read ({str(error).rstrip('.')}), and may be {' or '.join(lacking)}"
    if array.dtype.kind in "US" and not any(1 < array.size == math.prod(spec.shape) for spec in lacking.values()):
        return None
    for name, spec in lacking.items():
        if _has_size(entry, spec):
            return f"has the size of {name}"
    return f"is a tensor that nothing accounts for, and may be {' or '.join(lacking)}" if array.ndim else None


def refuse_unaccounted(others: list[Entry], lacking: Mapping[str, Spec]) -> None:
    """Else a dump would pass while its wrong output lies there under another name, or in another form."""
    others = sorted(others, key=lambda entry: is_reference(entry.name))
    suspects = [f"{entry.where} {why}" for entry in others if (why := _suspicion(entry, lacking))]
    if suspects:
        more = f" Also in doubt: {'; '.join(suspects[1:5])}." if suspects[1:] else ""
        raise InputError(
            f"{suspects[0]}, which the dump lacks. If it is your kernel's output, save it like the inputs, as "
            f"{' or '.join(f'output_{name}' for name in lacking)}; if not, take it out.{more}"
        )


def refuse_rivals(others: list[Entry], found: Mapping[str, tuple[Entry, Spec]], inputs: Collection[str]) -> None:
    """Else a reference that has an output's name would be judged, and the kernel's own result ignored."""
    only_read = {_key(name) for name in inputs} - {_key(name) for name in found}
    for entry in others:
        own = entry.name.rpartition("/")[2].lower()
        if entry.text or entry.harmless or entry.side == "input" or is_reference(entry.name) or _key(own) in only_read:
            continue
        for name, (chosen, spec) in found.items():
            named = RESULT.search(own) or re.search(rf"(?<![a-z]){re.escape(name.lower())}(?![a-z])", own)
            if named or _has_size(entry, spec):
                raise InputError(
                    f"{entry.where} may be {name}, by its {'name' if named else 'size'}, and so may {chosen.where}. "
                    f"Keep your kernel's output as {name}; take the other out, or call it golden_{name}."
                )
