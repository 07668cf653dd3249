// What Python asks for. bn3dlab/calibration/programs.py packs it.
#pragma once
#include "kernel_operator.h"

namespace calibration {

// In the order of KERNELS in that file.
enum Kernel : int64_t { kSweep, kFlagged, kQueued, kResident };

// In the order of WORK there. What a kernel does with each tile, or over and over with what lies in UB.
enum Work : int64_t {
    kNothing,
    kScalarAdd,
    kAdd,
    kStridedAdd,
    kMul,
    kDiv,
    kExp,
    kSqrt,
    kAdds,
    kMuls,
    kGeluCalls,
    // These need registers.
    kGelu,
    kNormCalls,
    kNormFunctions,
    kSpread,
    kModulo,
    kSoftmaxCalls,
    kSoftmaxFunctions,
    kSoftmaxMerged,
    kShortSoftmax,
    kCurve,
    kBroadcast,
    kAxpy,
    kRowSums,
    kColumnSums,
};

struct Program {
    int64_t kernel, work, cores;
    int64_t variant;      // of the work
    int64_t count;        // of tiles for each core, of passes, or of repetitions
    int64_t bytes;        // of a run in GM, or of an operand in UB
    int64_t runs, pitch;  // of a tile in GM
    int64_t buffers, bypass;
    int64_t second, third;  // where those operands lie in UB. A sweep's rows, and the parts of a row.
};

}  // namespace calibration
