from bn3dlab.precision.verdict import TITLES

__all__ = ["TITLES"]
