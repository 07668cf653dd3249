import ctypes
import os
from contextlib import contextmanager
from types import SimpleNamespace

from . import _device

_CARDS = os.environ.get("STANDIN_CARD", "Ascend950PR_9579").split(",")
_FIRST_VISIBLE = int(os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "0").split(",")[0])
CARD = _CARDS[_FIRST_VISIBLE] if len(_CARDS) > _FIRST_VISIBLE else "none"
CHIP = "ascend950" if "950" in CARD else "ascend910b"


class Stream:
    def __init__(self):
        self._launch = _device.make_stream(self, CHIP)

    @property
    def npu_stream(self):
        _device.empty_queue()
        return ctypes.cast(self._launch, ctypes.c_void_p).value


_current = [Stream()]


def is_initialized():
    return True


def current_stream(device=None):
    return _current[-1]


@contextmanager
def stream(stream):
    _current.append(stream)
    yield
    _current.pop()


@contextmanager
def device(device):
    yield


def is_available():
    return CARD != "none"


def current_device():
    return 0


def get_device_properties(device_name=None):
    return SimpleNamespace(
        name=CARD, vector_core_num=56 if CHIP == "ascend950" else 40, cube_core_num=28, L2_cache_size=2**20
    )


def synchronize(device=None):
    _device.empty_queue()
    if _device.faults:
        raise RuntimeError("npuSynchronizeDevice: error code is 507035. The vector core execution is abnormal.")
