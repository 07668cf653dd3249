from bn3dlab.precision.diagnosis import Relaunch

__all__ = ["Relaunch"]
