"""Which core, and which of its copies, stored each part of a tensor."""

from bn3dlab.emulator.results import Ownership, ownership

__all__ = ["Ownership", "ownership"]
