"""The typed functions of the operators that come with bn3dlab."""
