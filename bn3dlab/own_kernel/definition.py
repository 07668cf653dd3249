from bn3dlab.own_kernel import Kernel as Definition

__all__ = ["Definition"]
