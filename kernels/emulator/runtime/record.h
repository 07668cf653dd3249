// What an instruction does, apart from its values. The checker and the cost model read nothing else of it.
#pragma once
#include <vector>

#include "chip.h"
#include "report.h"

namespace bn3dlab::emu {

// WriteBack: the scalar unit's cache rewrites these bytes with the values that it loaded.
enum class Use : uint8_t { Read, Write, Atomic, WriteBack };

struct Touch {
    int64_t from, to;
    uint16_t call;  // in a vector function, the load or the store
    Use use;
    bool global;
};

// The register instructions of one vector function or tensor-level call.
struct VectorWork {
    int64_t counts[kUnits] = {};
    uint32_t longest_chain = 0;  // in cycles
};

struct Transfer {
    int64_t bytes = 0, runs = 0;
    int64_t moved = 0;     // with what rounding and straddling add
    int64_t expanded = 0;  // what NDDMA writes to UB
    bool bypass = false;
};

// A core has one, which each instruction fills afresh, so records take no memory once they are read.
struct Record {
    int32_t core = 0;
    Pipe pipe = kScalarPipe;
    uint16_t call = 0;
    bool on_tensors = true;  // the compiler's auto-sync follows tensor objects, and not raw pointers
    std::vector<Touch> touches;
    VectorWork work;    // on V
    Transfer transfer;  // on MTE2 and MTE3
};

// For each pipe of a core, how many of its instructions are known to be complete.
struct Clock {
    uint32_t pipes[kPipes] = {};
    uint32_t world = 0;  // numbers what is known of the other cores; 0 for nothing

    uint32_t& operator[](int pipe) { return pipes[pipe]; }
    uint32_t operator[](int pipe) const { return pipes[pipe]; }
};

}  // namespace bn3dlab::emu
