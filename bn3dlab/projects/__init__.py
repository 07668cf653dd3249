"""Runs operator projects in the vendor's form as they are."""

# The folders in which a project keeps a chip's own sources, the usual one first.
ARCH_FOLDERS = {"ascend950": ("arch35", "ascend950"), "ascend910b": ("arch22", "arch32", "ascend910b")}
