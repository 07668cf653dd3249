from bn3dlab.operators.tiler import Knob

__all__ = ["Knob"]
