"""RMS norm, as a project in the vendor's form with a golden and cases."""

import bn3dlab

OPERATOR = bn3dlab.Project("rms_norm", ".", "RmsNorm")
