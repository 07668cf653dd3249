from bn3dlab.own_kernel.golden import as_arrays, call_by_name

__all__ = ["as_arrays", "call_by_name"]
