from bn3dlab.calls.dispatch import call_untyped as call

__all__ = ["call"]
