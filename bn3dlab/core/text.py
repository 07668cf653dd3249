"""Decodes the text of users' files, and formats tables and numbers."""

from collections.abc import Sequence

from bn3dlab.core.errors import InputError

MIB = 1 << 20
# What our users' tools write. Unlimited, the detection takes a short GBK file for Japanese.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "gb18030", "cp1252"]


def decode(data: bytes, where: object) -> str:
    from charset_normalizer import from_bytes

    # Tables of numbers look like noise to its scoring, which then takes UTF-8 for GBK. With no sample to score,
    # valid UTF-8 wins, and then the multi-byte encoding in which all the bytes are valid.
    text = from_bytes(data, cp_isolation=_ENCODINGS, threshold=1.0, steps=1, chunk_size=0).best()
    if text is None:
        raise InputError(f"{where} is not text in UTF-8, UTF-16, GBK or Windows-1252. Save it as UTF-8.")
    return str(text)


def table(rows: Sequence[Sequence[str]], numeric: range = range(0)) -> list[str]:
    """Returns the lines of a table, with the `numeric` columns aligned to the right."""
    from tabulate import tabulate

    alignment = ["right" if column in numeric else "left" for column in range(len(rows[0]))]
    return tabulate(rows, tablefmt="plain", colalign=alignment, disable_numparse=True).splitlines()


def number(value: float | None, digits: int = 1) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def size_text(nbytes: float) -> str:
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 2**30 else f"{nbytes / MIB:,.0f} MiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
