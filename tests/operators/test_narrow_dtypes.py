"""Tensors of 8 and 4 bits, and complex ones, from a definition to a verdict."""

from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn
from own_kernels import FOLDER, normal

import bn3dlab
from bn3dlab.core.errors import InputError


def requantise(x, y, step=1.0, **knobs):
    return bn3dlab.Kernel(
        "requantise",
        source=FOLDER / "requantise.asc",
        entry="requantise",
        inputs=normal,
        golden=lambda x, step: {"y": np.rint(x / step).clip(-8, 7) if y == "int4" else x / step},
        launch=lambda case, config: {"blocks": 1, "arguments": ["x", "y", case.elements, case.options["step"]]},
        options={"step": step},
        outputs={"y": y},
        dtypes=[x],
        knobs={name: [value] for name, value in knobs.items()},
    )


def check(operator, count=4000):
    return bn3dlab.check(operator, shape=(count,), backend="sim")


def test_a_quantisation_passes_and_a_scale_that_is_slightly_off_fails():
    assert check(requantise("bf16", "float8_e4m3fn", 0.0713)).passed
    report = check(requantise("bf16", "float8_e4m3fn", 0.0713, FAULT="kOwn"))
    assert "another value than the golden's" in report.reason and report.outputs["y"].max_ulp == 1 and str(report)


def test_ties_in_the_data_show_the_rounding_mode():
    assert check(requantise("bf16", "float4_e2m1", 0.5)).passed
    assert not check(requantise("bf16", "float4_e2m1", 0.5, ROUNDING="CAST_ROUND")).passed


def test_4_bit_tensors_are_packed_both_ways_and_a_lost_byte_shows():
    operator = requantise("float4_e2m1", "int4", 0.25)
    assert check(operator, 1001).passed
    assert operator(np.array([0.5, -1, 6], float4_e2m1fn), backend="sim").astype(int).tolist() == [2, -4, 7]
    report = check(requantise("float4_e2m1", "int4", 0.25, FAULT="kSkippedRow"), 1000)
    assert report.outputs["y"].wrong_runs == [[998, 2]]


def test_a_tie_that_arithmetic_makes_may_fall_either_way():
    x = np.random.default_rng(0).normal(size=20000).astype(bfloat16)
    operator, wide = requantise("bf16", "float8_e4m3fn", 7.0), x.astype(np.float32)

    def passes(y):
        return bn3dlab.check(operator, tensors={"x": x, "y": y.astype(float8_e4m3fn)}).passed

    nudged = np.nextafter(wide / 7, np.float32(np.inf))
    assert (nudged.astype(float8_e4m3fn) != (wide / 7).astype(float8_e4m3fn)).sum() > 20
    assert passes(nudged) and not passes(wide / 7.05)


def test_a_dump_holds_the_bits_and_4_bit_ones_may_be_packed():
    operator, x = requantise("fp32", "float4_e2m1"), np.linspace(-7, 7, 101, dtype=np.float32)
    codes = x.astype(float4_e2m1fn).view(np.uint8)
    pairs = codes[::2] | np.append(codes[1::2], np.uint8(0)) << 4
    Path("dump").mkdir()
    np.save("dump/x.npy", x)
    pairs.tofile("dump/y.bin")
    assert bn3dlab.check(operator, tensors="dump").passed
    assert bn3dlab.check(operator, tensors={"x": x, "y": codes}).passed
    assert not bn3dlab.check(operator, tensors={"x": x, "y": pairs >> 4 | pairs << 4}).passed
    pairs[:-1].tofile("dump/y.bin")
    with pytest.raises(InputError, match="truncated"):
        bn3dlab.check(operator, tensors="dump")


HOST = """
#include "register/op_def_registry.h"
namespace ops {
static ge::graphStatus Tile(gert::TilingContext* context) {
    *context->GetTilingData<uint32_t>() = context->GetInputShape(0)->GetStorageShape().GetShapeSize();
    context->SetBlockDim(1);
    return ge::GRAPH_SUCCESS;
}
struct Square : OpDef {
    explicit Square(const char* name) : OpDef(name) {
        Input("x").DataType({ge::DT_COMPLEX64, ge::DT_FLOAT}).Format({ge::FORMAT_ND, ge::FORMAT_ND});
        Output("y").DataType({ge::DT_COMPLEX64, ge::DT_FLOAT8_E5M2}).Format({ge::FORMAT_ND, ge::FORMAT_ND});
        AICore().SetTiling(Tile).AddConfig("ascend950");
    }
};
OP_ADD(Square);
}
"""
KERNEL = """
#include "common.h"
extern "C" __global__ __aicore__ void square(GM_ADDR x, GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling) {
    Memory memory;
    const uint32_t count = *(__gm__ uint32_t*)tiling;
    Load(memory.Get<DTYPE_X>(0), x, 0, count);
    Mul(memory.Get<DTYPE_X>(1), memory.Get<DTYPE_X>(0), memory.Get<DTYPE_X>(0), count);
    PipeBarrier<PIPE_V>();
    Cast(memory.Get<DTYPE_Y>(2), memory.Get<DTYPE_X>(1), RoundMode::CAST_RINT, count);
    Store(y, 0, memory.Get<DTYPE_Y>(ORIG_DTYPE_Y == DT_COMPLEX64 ? 1 : 2), count);
}
"""
GOLDEN = """
import ml_dtypes, numpy as np
__golden__ = {"kernel": {"square": "golden"}}
def golden(x, wrong=False, **facts):
    if facts["output_dtypes"] == ("complex64",):
        return np.conj(x * x) if wrong else x * x
    x = np.where(x == 0, np.nan, x)  # as 0/0 would
    return (x * x * (1.01 if wrong else 1)).astype(ml_dtypes.float8_e5m2)
"""


def test_a_project_with_complex_and_8_bit_tensors():
    files = {"op_host/square.cpp": HOST, "op_kernel/square.cpp": KERNEL, "tests/assets/golden.py": GOLDEN}
    for name, text in (files | {"op_kernel/common.h": (FOLDER / "common.h").read_text()}).items():
        Path("square", name).parent.mkdir(parents=True, exist_ok=True)
        Path("square", name).write_text(text)
    project = bn3dlab.Project("square", "square")
    bits = project.case(
        None,
        testcase={
            "input_shapes": ((3, 16),),
            "input_dtypes": ("uint1",),
            "output_shapes": ((9,),),
            "output_dtypes": ("uint1",),
        },
    )
    assert [(buffer.nbytes, buffer.dtype) for buffer in project.buffers(bits)] == [(6, "uint8"), (2, "uint8")]
    for x, y in [("complex64", "complex64"), ("float32", "float8_e5m2")]:
        row = {"input_shapes": ((8, 500),), "input_dtypes": (x,), "output_shapes": ((8, 500),), "output_dtypes": (y,)}
        row |= {"precision_tolerances": ((0.001, 0.001),), "input_data_ranges": ((-3, 3, 0),)}
        for wrong in (False, True):
            report = bn3dlab.check(project, testcase=row | {"attributes": {"wrong": wrong}}, backend="sim")
            assert report.passed != wrong and not report.findings, report
