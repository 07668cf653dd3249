from bn3dlab.precision.diagnosis import Mutant as Wrong
from bn3dlab.precision.diagnosis import catalogue, diagnose
from bn3dlab.precision.diagnosis import mutant_outputs as result

__all__ = ["Wrong", "catalogue", "diagnose", "result"]
