"""A Kernel whose constants have known effects, whatever the cost model's own constants are."""

from pathlib import Path

import bn3dlab

SIM = {"shape": (4096,), "backend": "sim", "chip": "ascend950"}
SOURCE = """#include "kernel_operator.h"
#include "sizes.h"
using namespace AscendC;

extern "C" __global__ __vector__ void twice(GM_ADDR x, GM_ADDR y, uint32_t total) {
    GlobalTensor<float> xs, ys;
    xs.SetGlobalBuffer((__gm__ float*)x);
    ys.SetGlobalBuffer((__gm__ float*)y);
    TPipe pipe;
    TBuf<TPosition::VECCALC> room;
    pipe.InitBuffer(room, ROOM);
    LocalTensor<float> tile = room.Get<float>();
    for (uint32_t start = 0; start + TILE <= total; start += TILE) {
        DataCopy(tile, xs[start], TILE / (BLOCK_BYTES / 4) * 8);
        PipeBarrier<PIPE_ALL>();
        for (uint32_t n = 0; n <= PASSES + (MORE); ++n) {
            Muls(tile, tile, n ? 1.f : 2.f, TILE);
            PipeBarrier<PIPE_ALL>();
        }
        DataCopy(ys[start], tile, TILE);
        PipeBarrier<PIPE_ALL>();
    }
}
"""
SIZES = """#pragma once
constexpr uint32_t TILE = 256;  // any more is faster, and loses the tail of a shape that launch takes
#define PASSES 32               // fewer are faster, and as right
static const int ROOM = 8 * 1024, BLOCK_BYTES = 32;
constexpr uint32_t SPLIT = 2, UNUSED = 6;
"""


def launch(case, config):
    if case.elements % 256 or not 0 < case.elements <= 8192:
        raise ValueError("it takes multiples of 256")
    return {"blocks": 1, "arguments": ["x", "y", case.elements]}


def planted(more="0", **keywords):
    """`more` is a C++ expression for further needless passes."""
    Path("twice.asc").write_text(SOURCE.replace("MORE", more))
    Path("sizes.h").write_text(SIZES)
    inputs, golden = lambda case, rng: {"x": rng.normal(size=case.shape).astype("f4")}, lambda x: {"y": 2 * x}
    keywords = {"shapes": [(4096,), (768,)], "distributions": ["large"], "inputs": inputs} | keywords
    return bn3dlab.Kernel("twice", "twice.asc", "twice", golden=golden, launch=launch, **keywords)
