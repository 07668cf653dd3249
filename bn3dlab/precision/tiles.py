from bn3dlab.precision.places import given_tiles as dealt
from bn3dlab.precision.places import stored_tiles as stored

__all__ = ["dealt", "stored"]
