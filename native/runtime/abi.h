// The contract between the Python package and a kernel folder. Integers are all 64-bit, so Python
// passes plain arrays and offsets cannot wrap. Fields may be appended, never moved.
#pragma once
#include <stdint.h>

// Variants are built with hidden visibility, so that two of them never share an inline static.
#define BN3DLAB_EXPORT extern "C" __attribute__((visibility("default")))

namespace bn3dlab {

struct Case {
    int64_t item_bytes;
    int64_t channel_axis;
    int64_t rank;
    int64_t shape[8];
    int64_t dtype;  // as CANN numbers them: 0 for fp32, 1 for fp16, 27 for bf16
};

struct Machine {
    int64_t cores;
    int64_t cache_bytes;  // the last cache level
    int64_t ub_bytes;     // a vector core's local buffer; 0 on a CPU
    int64_t arch;         // the chip's __NPU_ARCH__; 0 on a CPU
};

// What a tiling function returns beside its own struct.
struct Refusal {
    char reason[256];  // empty when the configuration fits
};

// Reports one named figure of a tiling.
using Say = void (*)(const char* name, int64_t value);

// Works on tiles [first, last). Must not depend on which thread runs it.
using TileFunction = void (*)(const void* context, int64_t first, int64_t last);
using ForTiles = void (*)(TileFunction, const void* context, int64_t tiles, int64_t threads);

// A cpu kernel's entry. `tensors` holds the operator's inputs and then its outputs, all contiguous.
// Returns false when it could not allocate its scratch memory.
using CpuEntry = bool (*)(const void* tiling, void* const* tensors, const double* scalars, ForTiles);

// An AscendC kernel's entry, exported as bn3dlab_launch. It only enqueues its launches on the stream.
// After the outputs, `tensors` holds the workspace: as many bytes of GM as the tiling asks for, with any content.
using AscendEntry = void (*)(const void* tiling, void* const* tensors, const double* scalars, void* stream);

}  // namespace bn3dlab
