from bn3dlab.own_kernel.launch_tiler import SYSTEM_WORKSPACE_BYTES, Plan

__all__ = ["SYSTEM_WORKSPACE_BYTES", "Plan"]
