// The time of a vector function or a tensor-level call. docs/profiling.md describes the model.
#pragma once
#include <string.h>

#include <map>

#include "graph.h"
#include "graph_cost.h"

namespace bn3dlab::emu {

// What a call saves when the compiler fuses it into the loop of the call before.
struct Fusion {
    bool loop = false;
    bool load = false;   // it reads that call's result
    bool store = false;  // it writes over that result, which then need not be stored
};

class VectorModel {
public:
    explicit VectorModel(const Chip& chip) : chip_(chip) {}

    // A kernel runs the same few graphs over and over.
    VectorCost function(const std::vector<Node>& nodes) {
        uint64_t key = 0;
        for (const Node& node : nodes)
            key = mix(key, node.makers * 31 + (uint64_t{node.weight} << 32 | node.bank << 24 | node.unit << 16) * kOdd);
        const auto [known, is_new] = known_.try_emplace(key);
        if (is_new) known->second = GraphSchedule(chip_, nodes).run();
        return known->second;
    }

    // With registers a call is a loop over its repeats, which keeps a steady pace after the first few.
    VectorCost call(const VectorWork& work, Fusion fused) {
        if (!chip_.registers) return streamed(work);
        if (!fused.loop && work.repeats <= kSteady) return looped(work, work.repeats, fused);
        const VectorCost whole = looped(work, kSteady, fused), half = looped(work, kSteady / 2, fused);
        const double more = double(work.repeats - (fused.loop ? 0 : kSteady)) / (kSteady / 2);
        VectorCost cost = fused.loop ? VectorCost{chip_.units[work.demand.unit].forwarding} : whole;
        cost += {more * (whole.cycles - half.cycles), more * (whole.slots - half.slots),
                 int64_t(more * double(whole.instructions - half.instructions))};
        return cost;
    }

private:
    static constexpr int64_t kSteady = 128;
    static constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;

    static uint64_t mix(uint64_t key, uint64_t more) {
        key = (key ^ more) * kOdd;
        return key ^ key >> 29;
    }

    // The hardware makes one read of the two.
    static bool reads_twice(const VectorWork& work) {
        return work.known_sources == 2 && !memcmp(&work.sources[0], &work.sources[1], sizeof(Stride));
    }

    VectorCost looped(const VectorWork& work, int64_t repeats, Fusion fused) {
        uint64_t key = 1;
        for (const int64_t part :
             {repeats, int64_t{fused.loop + 2 * fused.load + 4 * fused.store}, int64_t{reads_twice(work)}})
            key = mix(key, part);
        for (const int part :
             {+work.form, +work.demand.unit, +work.demand.weight, +work.demand.steps, work.loads, work.steps})
            key = mix(key, part);
        for (const Stride& walk : {work.sources[0], work.sources[1], work.target})
            key = mix(key, bank_of(walk.first) | bank_of(walk.repeat_stride) << 4 | walk.block_stride << 8);
        const auto [known, is_new] = known_.try_emplace(key);
        if (!is_new) return known->second;
        std::vector<Node> nodes;
        work.form == VectorWork::kReduction ? add_reduction(nodes, work, repeats)
                                            : add_loop(nodes, work, repeats, fused);
        return known->second = GraphSchedule(chip_, nodes).run();
    }

    static uint64_t add_access(std::vector<Node>& nodes, Unit unit, const Stride& walk, int64_t repeat,
                               uint64_t makers) {
        return add_node(nodes, unit, makers, conflict_cycles(walk.block_stride, unit == kStore),
                        walk.first + repeat * walk.repeat_stride);
    }

    static void add_loop(std::vector<Node>& nodes, const VectorWork& work, int64_t repeats, Fusion fused) {
        const int steps = std::min<int>(std::max<int>(work.steps, work.demand.steps), kLongestGraph / kSteady * 2);
        for (int64_t repeat = 0; repeat < repeats; ++repeat) {
            if (!fused.loop) add_node(nodes, kMask, 0);
            uint64_t value = 0;
            for (int load = fused.load + reads_twice(work); load < work.loads; ++load)
                value = join_makers(value,
                                    add_access(nodes, kLoad, load < 2 ? work.sources[load] : work.target, repeat, 0));
            if (steps) value = add_node(nodes, work.demand.unit, value, work.demand.weight);
            if (steps > 1) value = add_refinement(nodes, steps);
            if (!fused.store) add_access(nodes, kStore, work.target, repeat, value);
        }
    }

    // As in the vendor's header: extremes and short sums gather in a register. A long sum reduces each repeat, and then
    // those results.
    static void add_reduction(std::vector<Node>& nodes, const VectorWork& work, int64_t repeats) {
        const Unit unit = work.demand.unit;
        const bool in_levels = unit == kReduce && repeats > 4;
        uint64_t value = 0;
        for (int64_t repeat = 0; repeat < repeats; ++repeat) {
            const uint64_t loaded = add_access(nodes, kLoad, work.sources[0], repeat, 0);
            if (in_levels) {
                add_access(nodes, kStore, {}, repeat, add_node(nodes, unit, loaded));
            } else {
                value = add_node(nodes, kSimple, add_node(nodes, kSimple, join_makers(value, loaded)));
            }
        }
        if (in_levels) {
            add_node(nodes, kBarrier, 0, kStoresBeforeLoads);
            value = add_node(nodes, kLoad, 0);
        }
        add_node(nodes, kStore, add_node(nodes, unit, value));
    }

    // Without registers a call streams from UB to UB, and each step of a composite is a call of its own.
    VectorCost streamed(const VectorWork& work) const {
        const Chip::Timing& timing = chip_.units[work.demand.unit];
        const int steps = std::max(work.steps, 1);
        const double interval = timing.interval * work.demand.weight, repeats = double(work.repeats);
        const int64_t period = std::min<int64_t>(work.repeats, 16);
        double pace = 0;
        for (int64_t repeat = 0; repeat < period; ++repeat)
            pace += repeat_cycles(work, repeat, interval) / double(period);
        return {steps * (repeats * pace + timing.latency) + (steps - 1) * chip_.vector_start_cycles,
                work.steps * repeats * interval, 0};
    }

    // UB is 3 rows of 16 banks, each column a group that serves one read and one write in a cycle. A write lands a
    // repeat later than the reads, and waits if one of them is in its very bank.
    double repeat_cycles(const VectorWork& work, int64_t repeat, double interval) const {
        constexpr int64_t kRowBlocks = 65536 / kBlock;
        if (work.form != VectorWork::kLanewise) return interval;
        int reads[2][16] = {}, writes[16] = {};
        uint64_t read_banks = 0, written_banks = 0;
        const auto walk = [&](const Stride& stride, int64_t turn, int* groups, uint64_t& banks) {
            for (int64_t block = 0; block < (stride.block_stride ? stride.blocks : 1); ++block) {
                const int64_t at = stride.first + turn * stride.repeat_stride + block * stride.block_stride;
                ++groups[bank_of(at)];
                banks |= uint64_t{1} << (at / kRowBlocks % 4 * 16 + bank_of(at));
            }
        };
        for (int source = 0; source < work.known_sources - reads_twice(work); ++source)
            walk(work.sources[source], repeat + 1, reads[source], read_banks);
        if (work.known_target) walk(work.target, repeat, writes, written_banks);
        int alone = 1, together = 1;
        for (int group = 0; group < 16; ++group) {
            alone = std::max({alone, reads[0][group], reads[1][group], writes[group]});
            together = std::max(together, reads[0][group] + reads[1][group]);
        }
        // Two sources in one group take turns, each for the whole interval.
        if (together > alone) return std::max(2 * interval, double(together));
        return std::max(interval, alone + (read_banks & written_banks ? chip_.write_conflict_cycles : 0));
    }

    const Chip& chip_;
    std::map<uint64_t, VectorCost> known_;
};

}  // namespace bn3dlab::emu
