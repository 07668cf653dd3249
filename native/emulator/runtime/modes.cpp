// The registers that outlive a kernel: the atomic mode, the vector mask, copy loops and the control bits.
#include "core.h"

namespace bn3dlab::emu {

void init_soc_state() {
    Core& c = core();
    Modes fresh;
    fresh.mask_known = true;
    fresh.control |= c.block.modes.control & int64_t{1} << 48;
    fresh.dequantise_scale = c.chip.registers ? 1.0f : c.block.modes.dequantise_scale;
    c.block.modes = fresh;
}

void set_atomic(Op op, Type type, Call call) {
    core().block.modes.atomic = {op, type};
    core().block.modes.atomic_call = call;
}

void set_mask_mode(bool counter, Call call) {
    core().block.modes.counter = counter;
    core().block.modes.counter_call = call;
}

void set_vector_mask(uint64_t high, uint64_t low) {
    Modes& modes = core().block.modes;
    modes.mask[0] = low;
    modes.mask[1] = high;
    modes.mask_known = true;
}

void set_dequantise_scale(float scale) { core().block.modes.dequantise_scale = scale; }

void set_copy_loops(bool load, const CopyLoops& loops, Call call) {
    Core& c = core();
    for (int level = 0; level < 2; ++level) {
        const int64_t ub = (load ? loops.target_strides : loops.source_strides)[level];
        const int64_t gm = (load ? loops.source_strides : loops.target_strides)[level];
        if (!c.within("a loop size of", loops.sizes[level], 0, (1 << 21) - 1, call)) return;
        if (loops.sizes[level] < 2) continue;
        if (!c.within("a UB stride of", ub, 0, (1 << 21) - 1, call) || !c.aligned(ub, kBlock, call) ||
            !c.within("a GM stride of", gm, 0, (int64_t{1} << 40) - 1, call)) {
            return;
        }
    }
    c.block.modes.loops[load] = loops;
    c.block.modes.loops_call[load] = call;
}

int64_t control_bit(int bit) { return core().block.modes.control >> bit & 1; }

void set_control_bit(int bit, bool on) { core().block.modes.control ^= (control_bit(bit) ^ on) << bit; }

void check_modes_restored(Core& c) {
    const auto left = [&](Call call, const char* what, const char* cure) {
        c.report.find("state", call, "%s, and the kernel ends so. The next kernel on this core inherits it: %s", what,
                      cure);
    };
    const Modes& modes = c.block.modes;
    if (modes.atomic.op != Op::Move) left(modes.atomic_call, "turns an atomic mode on", "call SetAtomicNone");
    if (modes.counter && modes.counter_call) left(*modes.counter_call, "turns counter mode on", "call SetMaskNorm");
    for (const bool load : {false, true}) {
        if (modes.loops[load].repeats()) left(modes.loops_call[load], "makes copies loop", "call ResetLoopModePara");
    }
}

}  // namespace bn3dlab::emu
