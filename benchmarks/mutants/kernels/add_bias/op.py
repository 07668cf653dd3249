"""A bias and a ReLU, as a project in the vendor's form with one case and no golden."""

import bn3dlab

OPERATOR = bn3dlab.Project("add_bias", ".", "AddBias")
