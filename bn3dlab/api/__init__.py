"""Holds the typed functions of the operators that come with bn3dlab, and their dropout masks."""
