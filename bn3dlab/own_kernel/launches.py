from bn3dlab.own_kernel.launch_tiler import SYSTEM_WORKSPACE_BYTES

__all__ = ["SYSTEM_WORKSPACE_BYTES"]
