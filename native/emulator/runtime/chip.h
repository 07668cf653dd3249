// A row of chips.toml, which arrives as name=value words. That file says what each constant means.
#pragma once
#include <stdint.h>

namespace bn3dlab::emu {

// The classes of vector instructions. Those before kLoad compute, and those from kBarrier on take no unit.
enum Unit : uint8_t {
    kSimple,
    kAdd,
    kMultiply,
    kCast,
    kExponential,
    kDivide,
    kIntegerDivide,
    kShuffle,
    kExtreme,
    kReduce,
    kMask,
    kLoad,
    kStore,
    kGather,
    kScatter,
    kBarrier,
    kTurn,  // an iteration of an unrolled loop begins
    kLoopEnd,
    kFolded,  // into the instruction that takes its result
};
constexpr int kUnits = kBarrier;

double constant(const char* row, const char* name, bool required = true);

struct Chip {
    explicit Chip(const char* text);

    struct Timing {
        double interval, latency, forwarding;
    };

    const char* row;
    Timing units[kUnits];
#define WHOLE(name) int64_t name = static_cast<int64_t>(constant(row, #name))
#define REAL(name) double name = constant(row, #name)
#define WITH_REGISTERS(name) double name = constant(row, #name, registers)
#define WITHOUT_REGISTERS(name) double name = constant(row, #name, !registers)
    bool registers = constant(row, "registers"), vector_in_order = constant(row, "vector_in_order");
    bool advises = constant(row, "advises", false);  // no fact of the chip: the caller asks for what_if.h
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
    REAL(launch_us);
    REAL(launch_us_per_core);
    REAL(second_core_us);
    REAL(block_cycles);
    REAL(tiling_cycles);
    REAL(tiling_cycles_per_core);
    REAL(fetch_cycles);
    REAL(fetch_cycles_per_core);
    REAL(call_instructions);

    REAL(issue_cycles);
    REAL(call_cycles);
    REAL(queue_cycles);
    REAL(operation_cycles);
    REAL(scalar_access_cycles);

    REAL(copy_cycles);
    REAL(pipe_bytes_per_cycle);
    REAL(load_start_cycles);
    REAL(latency_cycles);
    REAL(store_latency_cycles);
    REAL(meeting_cycles);
    REAL(crowding);
    REAL(gm_bytes_per_us);
    REAL(l2_bytes_per_us);
    REAL(l2_bytes);
    REAL(l2_share);
    REAL(run_overhead_bytes);
    REAL(bypass_overhead_bytes);
    REAL(write_overhead_bytes);
    REAL(write_share);
    REAL(ragged_bytes);
    REAL(straddle_share);
    REAL(same_address_factor);
    WITH_REGISTERS(nddma_cycles);
    WITH_REGISTERS(nddma_element_cycles);

    REAL(vector_start_cycles);
    WITHOUT_REGISTERS(write_conflict_cycles);
    WITH_REGISTERS(vector_drain_cycles);
    WITH_REGISTERS(ports);
    WITH_REGISTERS(port_depth);
    WITH_REGISTERS(dispatch_width);
    WITH_REGISTERS(port_factor);
    WITH_REGISTERS(rename_registers);
    WITH_REGISTERS(ub_access_cycles);
    WITH_REGISTERS(gather_cycles);
    WITH_REGISTERS(reduce_cycles);
    WITH_REGISTERS(mask_cycles);
    WITH_REGISTERS(integer_divide_cycles);
    WITH_REGISTERS(loop_cycles);
    WITH_REGISTERS(loop_gap_cycles);
    WITH_REGISTERS(barrier_cycles);
    WITH_REGISTERS(thread_start_cycles);
    WITH_REGISTERS(warp_sector_cycles);
    WITH_REGISTERS(warp_operation_cycles);
#undef WHOLE
#undef REAL
#undef WITH_REGISTERS
#undef WITHOUT_REGISTERS
};

}  // namespace bn3dlab::emu
