"""What a project's op_host code says of its operator, what it is asked, and what its tiling answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from numpy.typing import NDArray


@dataclass(frozen=True)
class Parameter:
    """An input or an output. The dtypes and formats of all parameters are read column by column."""

    name: str
    kind: Literal["required", "optional", "dynamic"]
    dtypes: tuple[str, ...]
    formats: tuple[str, ...]
    by_value: bool = False  # the host code reads its values
    initial: float | None = None  # the runtime fills this output before the launch
    shape_by_kernel: bool = False  # OutputShapeDependOnCompute: the entry takes one more address, for the shapes


@dataclass(frozen=True)
class Attribute:
    name: str
    type: str  # int, float, bool, str, list_int, list_float, list_bool or list_list_int
    required: bool
    default: Any = None


@dataclass(frozen=True)
class OpDef:
    """For one chip."""

    op_type: str
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    attributes: tuple[Attribute, ...]
    socs: tuple[str, ...]
    op_file: str | None = None
    op_interface: str | None = None


@dataclass(frozen=True)
class TensorDesc:
    shape: tuple[int, ...]
    dtype: str
    format: str = "ND"
    origin_shape: tuple[int, ...] | None = None
    origin_format: str | None = None
    value: NDArray[Any] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Call:
    """A sequence for each parameter: empty for an absent one, and longer for a dynamic one."""

    inputs: Sequence[Sequence[TensorDesc]]
    outputs: Sequence[Sequence[TensorDesc]]
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Tiling:
    key: int
    blocks: int
    data: bytes
    workspaces: tuple[int, ...]  # as the project set them, so with the system's part
    template_arguments: tuple[str, ...] | None = None  # C++ text, where the project uses ASCENDC_TPL_*
    struct: str | None = None  # the class that REGISTER_TILING_DATA_CLASS names for this key
    local_memory_bytes: int = 0
    schedule_mode: int = 0
    template_struct: str | None = None  # the ASCENDC_TPL_TILING_STRUCT_SEL of these template arguments
    # CANN's functions for which ours gave an estimate. The emulator does not read their results; a card would.
    estimates: tuple[str, ...] = ()
