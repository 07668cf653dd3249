"""What a tiling may know of the machine that it is for."""


class Target:
    name: str  # of the back end
    time_source: str  # "measured" or "modelled"
    folder: str  # under kernels/<operator>/
    source: str  # the kernel's file in that folder
    cores: int
    cache_bytes: int
    chip: str | None = None
    ub_bytes = 0
    arch = 0  # the chip's __NPU_ARCH__
