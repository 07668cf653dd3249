"""Gives checks/ the arrays that live in files."""

from contextlib import AbstractContextManager

from bn3dlab.dumps import formats


class Mapped(AbstractContextManager["Mapped"]):
    empty = staticmethod(formats.empty)
    plain = staticmethod(formats.plain)

    def __exit__(self, *_: object) -> None:
        """Does nothing: the arrays stay valid."""
