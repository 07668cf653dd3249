// The time of a vector function or a tensor-level call. docs/profiling.md describes the model.
#pragma once
#include <string.h>

#include <unordered_map>
#include <utility>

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
    VectorCost function(const Graph& nodes) {
        uint64_t key = 0, other = 1;  // they take the nodes in turn, so that the host works on two at once
        for (size_t index = 0; index < nodes.size(); ++index) {
            const Node& node = nodes[index];
            const uint64_t kind = uint64_t{node.weight} << 32 | node.bank << 16 | node.unit;
            const auto product = __uint128_t{node.makers ^ 0xa0761d6478bd642f} * (kind ^ key ^ 0xe7037ed1a0b428db);
            key = std::exchange(other, uint64_t(product) ^ uint64_t(product >> 64));
        }
        return remembered(mix(mix(0, key), other), [&] { return GraphSchedule(chip_, nodes).run(); });
    }

    VectorCost call(const VectorWork& work, Fusion fused) {
        uint64_t key = key_of(work, work.repeats, fused);
        key = mix(key, 2 * work.known_sources + work.known_target);
        for (const Stride* walk : {&work.sources[0], &work.sources[1], &work.target})
            key = mix(mix(key, walk->first << 8 | walk->blocks), walk->repeat_stride << 32 ^ walk->block_stride);
        return remembered(key, [&] { return chip_.registers ? in_registers(work, fused) : streamed(work); });
    }

private:
    static constexpr int64_t kSteady = 128;

    static uint64_t mix(uint64_t key, uint64_t more) {
        key = (key ^ more) * 0x9e3779b97f4a7c15;
        return key ^ key >> 29;
    }

    // Of all but the operands' places.
    static uint64_t key_of(const VectorWork& work, int64_t repeats, Fusion fused) {
        const uint64_t flags = fused.loop + 2 * fused.load + 4 * fused.store + 8 * reads_twice(work);
        const uint64_t kind =
            uint64_t{work.form} << 24 | work.demand.unit << 16 | work.demand.weight << 8 | work.demand.steps;
        return mix(mix(mix(1, repeats), flags << 32 | kind), uint64_t(work.loads) << 32 | uint32_t(work.steps));
    }

    template <class F>
    VectorCost remembered(uint64_t key, F cost) {
        const auto known = known_.find(key);
        return known != known_.end() ? known->second : known_.emplace(key, cost()).first->second;
    }

    // With registers a call is a loop over its repeats, which keeps a steady pace after the first few.
    VectorCost in_registers(const VectorWork& work, Fusion fused) {
        if (!fused.loop && work.repeats <= kSteady) return looped(work, work.repeats, fused);
        const VectorCost whole = looped(work, kSteady, fused), half = looped(work, kSteady / 2, fused);
        const double more = double(work.repeats - (fused.loop ? 0 : kSteady)) / (kSteady / 2);
        VectorCost cost = fused.loop ? VectorCost{chip_.units[work.demand.unit].forwarding} : whole;
        cost += {more * (whole.cycles - half.cycles), more * (whole.slots - half.slots),
                 int64_t(more * double(whole.instructions - half.instructions))};
        return cost;
    }

    // The hardware makes one read of the two.
    static bool reads_twice(const VectorWork& work) {
        return work.known_sources == 2 && !memcmp(&work.sources[0], &work.sources[1], sizeof(Stride));
    }

    VectorCost looped(const VectorWork& work, int64_t repeats, Fusion fused) {
        uint64_t key = key_of(work, repeats, fused);
        for (const Stride& walk : {work.sources[0], work.sources[1], work.target})
            key = mix(key, bank_of(walk.first) | bank_of(walk.repeat_stride) << 4 | walk.block_stride << 8);
        return remembered(key, [&] {
            Graph nodes;
            work.form == VectorWork::kReduction ? add_reduction(nodes, work, repeats)
                                                : add_loop(nodes, work, repeats, fused);
            return GraphSchedule(chip_, nodes).run();
        });
    }

    static uint64_t add_access(Graph& nodes, Unit unit, const Stride& walk, int64_t repeat, uint64_t makers) {
        return add_node(nodes, unit, makers, conflict_cycles(walk.block_stride, unit == kStore),
                        walk.first + repeat * walk.repeat_stride);
    }

    static void add_loop(Graph& nodes, const VectorWork& work, int64_t repeats, Fusion fused) {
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
    static void add_reduction(Graph& nodes, const VectorWork& work, int64_t repeats) {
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
    std::unordered_map<uint64_t, VectorCost> known_;
};

}  // namespace bn3dlab::emu
