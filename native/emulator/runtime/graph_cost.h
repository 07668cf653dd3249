// Schedules the dependency graph of a vector function on an out-of-order core. docs/profiling.md describes it.
#pragma once
#include <algorithm>
#include <queue>

#include "record.h"

namespace bn3dlab::emu {

template <class F>
inline void each_maker(const Node& node, size_t index, F visit) {
    for (uint64_t makers = node.makers; makers; makers >>= 16) {
        if (const size_t number = makers & 0xffff; number && number <= index) visit(number - 1);
    }
}

// Older instructions come first, so taking them in order and giving each the earliest gap is the hardware's choice.
class GraphSchedule {
public:
    GraphSchedule(const Chip& chip, const Graph& nodes)
        : chip_(chip), nodes_(nodes), ready_(nodes.size()), freed_(nodes.size()), readers_(nodes.size()) {}

    VectorCost run() {
        for (size_t index = 0; index < nodes_.size(); ++index)
            each_maker(nodes_[index], index, [&](size_t maker) { ++readers_[maker]; });
        for (size_t index = 0; index < nodes_.size();) {
            const size_t length = body_length(index), turns = interleaved_turns(index, length);
            for (size_t at = 0; at < length; ++at) {
                for (size_t turn = 0; turn < turns; ++turn) place(index + turn * length + at);
            }
            index += turns * length;
        }
        cost_.cycles = std::max(cost_.cycles, dispatched_);
        return cost_;
    }

private:
    // Each cycle has room for one cycle's work, which instructions share.
    class Resource {
    public:
        double claim(double from, double work) {
            double start = -1;
            for (size_t cycle = size_t(from); work > 0; ++cycle) {
                if (cycle >= used_.size()) used_.resize(2 * cycle + 64);
                const double taken = std::min(work, 1 - used_[cycle]);
                if (taken < 1e-9 && taken < work) continue;
                if (start < 0) start = double(cycle) + used_[cycle];
                used_[cycle] += taken;
                work -= taken;
            }
            return std::max(start, from);
        }

    private:
        std::vector<double> used_;
    };

    static constexpr double kReadToRelease = 4;  // a register is free this long after its last reader starts
    static constexpr double kStoreForwarding = 2;

    size_t body_length(size_t index) const {
        size_t end = index + 1;
        if (nodes_[index].unit != kTurn) return 1;
        while (end < nodes_.size() && nodes_[end].unit != kTurn && nodes_[end].unit != kLoopEnd) ++end;
        return end - index;
    }

    // `#pragma unroll` lets the compiler alternate the instructions of iterations that do not depend on each other.
    size_t interleaved_turns(size_t first, size_t length) const {
        size_t turns = 1;
        for (; nodes_[first].unit == kTurn && turns < nodes_[first].weight; ++turns) {
            const size_t begin = first + turns * length;
            bool fits = begin < nodes_.size() && nodes_[begin].unit == kTurn && body_length(begin) == length;
            for (size_t at = 0; fits && at < length; ++at) {
                fits = nodes_[begin + at].unit != kBarrier;
                each_maker(nodes_[begin + at], begin + at,
                           [&](size_t maker) { fits &= maker < first || (maker - first) % length <= at; });
            }
            if (!fits) break;
        }
        return turns;
    }

    static bool takes_register(Unit unit) { return unit < kMask || unit == kLoad || unit == kGather; }

    // A result holds a physical register from its dispatch to its last reader. That is the window.
    void take_register() {
        for (++held_; double(held_) > chip_.rename_registers && !releases_.empty(); --held_) {
            dispatched_ = std::max(dispatched_, releases_.top());
            releases_.pop();
        }
    }

    void place(size_t index) {
        const Node& node = nodes_[index];
        if (node.unit == kTurn) return;
        if (node.unit == kLoopEnd) return end_loop();
        if (takes_register(node.unit)) take_register();
        double start = dispatched_;
        each_maker(node, index, [&](size_t maker) { start = std::max(start, ready_[maker]); });
        ready_[index] = start;
        if (node.unit != kFolded) {
            dispatched_ += 1 / chip_.dispatch_width;
            ++cost_.instructions;
            in_loop_ = true;
        }
        if (node.unit == kBarrier) fence(node.weight);
        if (node.unit < kUnits) {
            const Chip::Timing& timing = chip_.units[node.unit];
            start = node.unit < kLoad ? compute(node, start) : access(node, start);
            const double longer = node.unit == kIntegerDivide ? chip_.integer_divide_cycles : node.weight - 1.0;
            const double done = freed_[index] = start + timing.latency + longer;
            ready_[index] = start + timing.forwarding + longer;
            cost_.cycles = std::max(cost_.cycles, done);
            if (node.unit >= kLoad)
                (is_store(node) ? stores_done_ : loads_done_) =
                    std::max(is_store(node) ? stores_done_ : loads_done_, done);
        }
        if (!readers_[index]) release(index);
        each_maker(node, index, [&](size_t maker) {
            freed_[maker] = std::max(freed_[maker], start + kReadToRelease);
            if (!--readers_[maker]) release(maker);
        });
    }

    void release(size_t index) {
        if (takes_register(nodes_[index].unit)) releases_.push(freed_[index]);
    }

    // An outer loop that ends with its inner one costs nothing more.
    void end_loop() {
        if (!in_loop_) return;
        in_loop_ = false;
        loop_ended_ = dispatched_ = std::max(dispatched_ + chip_.loop_cycles, loop_ended_ + chip_.loop_gap_cycles);
    }

    void fence(uint32_t orders) {
        const double loaded = loads_done_ + chip_.barrier_cycles, stored = stores_done_ + chip_.barrier_cycles;
        if (orders & kStoresBeforeLoads) loads_from_ = stored;
        if (orders & kLoadsBeforeStores) stores_from_ = std::max(stores_from_, loaded);
        if (orders & kStoresBeforeStores) stores_from_ = std::max(stores_from_, stored);
    }

    // A port holds only so many instructions in flight, so a long latency also costs throughput.
    double compute(const Node& node, double start) {
        if (node.unit == kMask) {  // masks count down one register, so each holds up the next
            dispatched_ = std::max(dispatched_, mask_made_);
            mask_made_ = dispatched_ + chip_.mask_cycles;
            return dispatched_;
        }
        const Chip::Timing& timing = chip_.units[node.unit];
        const double interval = timing.interval * node.weight;
        const double slots = node.unit == kIntegerDivide
                                 ? chip_.integer_divide_cycles * chip_.ports
                                 : std::max<double>(node.weight, timing.latency / chip_.port_depth) * chip_.port_factor;
        cost_.slots += std::max(slots / chip_.port_factor, interval);
        if (node.unit == kExponential || node.unit == kDivide) start = special_.claim(start, interval / chip_.ports);
        if (node.unit >= kShuffle)
            start = first_port_.claim(start, node.unit == kShuffle ? interval : chip_.reduce_cycles);
        return ports_.claim(start, slots / chip_.ports);
    }

    static bool is_store(const Node& node) { return node.unit == kStore || node.unit == kScatter; }

    // Eight blocks in a row lie in 8 of the 16 banks, and a bank serves one access in a cycle.
    double access(const Node& node, double start) {
        start = is_store(node) ? std::max(start + kStoreForwarding, stores_from_) : std::max(start, loads_from_);
        if (node.unit >= kGather) return ub_.claim(start, chip_.gather_cycles);
        if (is_store(node)) start = store_port_.claim(start, node.weight);
        const double upper = (node.bank <= 8 ? node.bank : 16 - node.bank) / 8.0;
        start = banks_[1].claim(banks_[0].claim(start, 1 - upper), upper);
        return ub_.claim(start, node.weight > 1 ? node.weight : chip_.ub_access_cycles);
    }

    const Chip& chip_;
    const Graph& nodes_;
    std::vector<double> ready_, freed_;
    std::vector<uint32_t> readers_;  // that are not placed yet
    std::priority_queue<double, std::vector<double>, std::greater<>> releases_;
    int64_t held_ = 0;
    Resource ports_, first_port_, special_, ub_, store_port_, banks_[2];
    double dispatched_ = 0, loop_ended_ = 0, mask_made_ = 0;
    double loads_done_ = 0, stores_done_ = 0, loads_from_ = 0, stores_from_ = 0;
    bool in_loop_ = false;
    VectorCost cost_;
};

}  // namespace bn3dlab::emu
