// A row of chips.toml, which arrives as name=value words.
#pragma once
#include <stdint.h>

namespace bn3dlab::emu {

enum Unit { kSimple, kCast, kDivide, kExact, kReduce, kLoad, kStore, kGather, kBarrier, kUnits };

double constant(const char* row, const char* name, bool required = true);

struct Chip {
    explicit Chip(const char* text);

    const char* row;
    double slots[kUnits];
    uint32_t latency[kUnits];
#define WHOLE(name) int64_t name = static_cast<int64_t>(constant(row, #name))
#define REAL(name) double name = constant(row, #name)
#define WITH_REGISTERS(name) double name = constant(row, #name, registers)
    bool registers = constant(row, "registers"), vector_in_order = constant(row, "vector_in_order");
    WHOLE(cores);
    WHOLE(ub_bytes);
    WHOLE(ub_reserved_bytes);
    WHOLE(sector_bytes);
    WHOLE(line_bytes);
    WHOLE(buffers);
    WHOLE(queue_buffers);
    WHOLE(position_buffers);
    WHOLE(load_runs);
    WHOLE(store_runs);
    REAL(clock_mhz);
    REAL(l2_bytes);
    REAL(gm_bytes_per_us);
    REAL(l2_bytes_per_us);
    REAL(launch_us);
    REAL(load_start_cycles);
    REAL(store_start_cycles);
    REAL(issue_cycles);
    REAL(scalar_access_cycles);
    REAL(vector_start_cycles);
    REAL(launch_us_per_core);
    REAL(copy_cycles);
    REAL(pipe_bytes_per_cycle);
    REAL(latency_cycles);
    REAL(run_overhead_bytes);
    WITH_REGISTERS(vector_issue_width);
    WITH_REGISTERS(nddma_cycles);
    WITH_REGISTERS(nddma_rate);
    WITH_REGISTERS(nddma_shared_rate);
#undef WHOLE
#undef REAL
#undef WITH_REGISTERS
};

}  // namespace bn3dlab::emu
