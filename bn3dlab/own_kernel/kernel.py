from bn3dlab.own_kernel import Kernel

__all__ = ["Kernel"]
