// Plays the steps of all blocks on their cores' pipes, with the copies in one order of time.
#pragma once
#include <string.h>

#include <queue>

#include "ledger.h"
#include "memory_cost.h"

namespace bn3dlab::emu {

// What S does up to a step, as counts. What is new, the core runs for the first time, and has to fetch.
struct ScalarWork {
    float operations = 0, new_operations = 0;
    uint16_t new_calls = 0, queue_calls = 0;
    uint16_t accesses = 0, misses = 0;  // of the step itself
};

struct Step {
    // The start-up of kOverlapping work can pass while the pipe's previous instruction runs.
    enum Kind : uint8_t { kSignal, kAwait, kArrive, kDepart, kWork, kOverlapping, kCopy, kThreads };
    Kind kind;
    Pipe pipe;
    uint16_t call;
    // The number of a signal, a rendezvous or a copy. Of threads, their sectors. Of other work, 1 if it is estimated.
    uint32_t token = 0;
    float cycles = 0;  // on V; of threads, their warps' operations
    ScalarWork scalar{};

    // Of S, for the instruction alone.
    double issue_cycles(const Chip& chip) const {
        return kind < kWork || kind == kCopy ? chip.issue_cycles : pipe == kVectorPipe ? chip.call_cycles : 0;
    }
};

// What one block issued. Most blocks issue the same as some other, at other addresses.
struct Script {
    std::vector<Step> steps;
    std::vector<Copy> copies;

    bool operator<(const Script& other) const {
        const int order = compare(steps, other.steps);
        return order ? order < 0 : compare(copies, other.copies) < 0;
    }

private:
    static_assert(sizeof(Step) == 28 && sizeof(Copy) == 48, "padding would upset the comparison");
    template <class T>
    static int compare(const std::vector<T>& a, const std::vector<T>& b) {
        if (a.size() != b.size()) return a.size() < b.size() ? -1 : 1;
        return a.empty() ? 0 : memcmp(a.data(), b.data(), a.size() * sizeof(T));
    }
};

struct BlockScript {
    size_t script = 0;
    std::vector<int64_t> origins;  // for each allocation, the address that its copies count from
};

struct RendezvousTime {
    int64_t missing = 0;
    double last_arrival = 0;
    uint16_t call = 0;
};

// All that a launch issued. Only its cycles on V depend on a constant.
struct Issued {
    std::vector<Script> scripts;
    std::vector<BlockScript> blocks;
    std::vector<RendezvousTime> rendezvous;
    int64_t space = 0;  // that its allocations take, end to end
    int64_t tiling_bytes = 0;

    int64_t cores(const Chip& chip) const { return std::min<int64_t>(blocks.size(), chip.cores); }

    // What passes before any core starts on the kernel's own code.
    double fixed_cycles(const Chip& chip) const {
        // Vector cores come in pairs, and the second of each has its own cost.
        const int64_t started = std::min(cores(chip), chip.cores / 2), lines = (tiling_bytes + 511) / 512;
        return (chip.launch_us + chip.launch_us_per_core * double(started - 1) +
                chip.second_core_us * double(cores(chip) - started)) *
                   chip.clock_mhz +
               double(lines) * chip.tiling_cycles + (lines ? chip.tiling_cycles_per_core * double(cores(chip)) : 0);
    }
};

class Schedule {
public:
    Schedule(const Chip& chip, const Issued& issued, MemoryModel& memory, Ledger& ledger)
        : chip_(chip), issued_(issued), rendezvous_(issued.rendezvous), memory_(memory), ledger_(ledger) {}

    // In cycles. The last two are means of the cores.
    struct Times {
        std::vector<double> ends;  // of each core
        double last = 0, fixed = 0;
        double fetch = 0;    // for which S waits for code
        double guessed = 0;  // of work whose cost is little known
    };

    Times run() {
        const size_t count = issued_.cores(chip_);
        const double begin = totals_.fixed = issued_.fixed_cycles(chip_);
        cores_.resize(count);
        for (size_t index = 0; index < count; ++index) {
            cores_[index].index = index;
            start_block(cores_[index], index, begin);
            turns_.push({begin, index});
        }
        while (!turns_.empty()) {
            CoreState& core = cores_[turns_.top().second];
            turns_.pop();
            advance(core);
        }
        for (const CoreState& core : cores_) {
            totals_.ends.push_back(core.end());
            totals_.last = std::max(totals_.last, core.end());
        }
        if (count) totals_.fetch /= double(count), totals_.guessed /= double(count);
        return totals_;
    }

private:
    static constexpr double kPending = -1;
    // S stalls at a full queue. These are the 950's depths; none is published for the 910B.
    static constexpr size_t kDepths[kPipes] = {1, 32, 16, 16};
    static constexpr uint32_t kSignals = 256;  // an older one has long fired

    struct PipeState {
        struct Slot {
            const Step* step;
            double time;  // when it was issued; once taken, when it left the queue
        } queue[32] = {};
        size_t issued = 0, taken = 0;
        double idle = 0, done = 0;  // it can take another step; and its copies have also landed
        double released = 0;        // by its last wait
        uint16_t last_call = 0;
    };

    struct Signal {
        uint32_t token;
        Pipe pipe;
        uint16_t call;
        double time;
    };

    struct CoreState {
        size_t index = 0, block = 0, next = 0;
        bool cold = true, blocked = false;
        PipeState pipes[kPipes];
        Signal signals[kSignals] = {};

        double end() const { return std::max({pipes[0].done, pipes[1].done, pipes[2].done, pipes[3].done}); }
    };

    static void start_block(CoreState& core, size_t block, double begin) {
        core.block = block;
        core.next = 0;
        for (PipeState& pipe : core.pipes) pipe.idle = pipe.done = begin;
    }

    const Script& script_of(const CoreState& core) const { return issued_.scripts[issued_.blocks[core.block].script]; }

    // Returns what S spends before it has issued the step.
    double prepare(const Step& step) {
        const ScalarWork& work = step.scalar;
        const double arithmetic = work.operations * chip_.operation_cycles;
        const double instructions = work.new_operations + work.new_calls * chip_.call_instructions;
        const double fetch = instructions * (chip_.fetch_cycles + chip_.fetch_cycles_per_core * double(cores_.size()));
        totals_.fetch += fetch, totals_.guessed += arithmetic;
        return step.issue_cycles(chip_) + work.queue_calls * chip_.queue_cycles + arithmetic + fetch;
    }

    // For which a step holds its pipe. In GM, a line that S has not cached takes as long as any load.
    double duration(const CoreState& core, const Step& step) const {
        if (step.pipe == kScalarPipe)
            return step.scalar.accesses * chip_.scalar_access_cycles + step.scalar.misses * chip_.latency_cycles;
        if (step.kind == Step::kThreads) return chip_.thread_start_cycles;
        if (step.kind != Step::kCopy) return step.cycles;
        const Copy& copy = script_of(core).copies[step.token];
        const double moving = copy.moved / chip_.pipe_bytes_per_cycle;
        if (!copy.expanded) return chip_.copy_cycles + moving;
        return chip_.nddma_cycles + std::max(moving, copy.expanded * chip_.nddma_element_cycles);
    }

    // Whether few published times, or none, stand behind its cost.
    bool is_guessed(const CoreState& core, const Step& step) const {
        if (step.kind == Step::kCopy) return script_of(core).copies[step.token].expanded;
        return step.kind == Step::kThreads || step.pipe == kScalarPipe || step.token;
    }

    // S passes over every step, and waits only at its own.
    void issue(CoreState& core) {
        const std::vector<Step>& steps = script_of(core).steps;
        PipeState& scalar = core.pipes[kScalarPipe];
        for (; core.next < steps.size() && scalar.issued == scalar.taken; ++core.next) {
            const Step& step = steps[core.next];
            PipeState& pipe = core.pipes[step.pipe];
            if (pipe.issued - pipe.taken == kDepths[step.pipe]) return;
            auto& slot = pipe.queue[pipe.issued++ & (kDepths[step.pipe] - 1)];
            if (slot.time > scalar.idle) {
                ledger_.wait(kScalarPipe, step.call, step.pipe, pipe.last_call, slot.time - scalar.idle);
                scalar.idle = slot.time;
            }
            slot = {&step, scalar.done = scalar.idle += prepare(step)};
            if (step.kind == Step::kSignal) core.signals[step.token % kSignals] = {step.token, step.pipe, 0, kPending};
        }
    }

    // A cross-core flag travels as a store does, and the cores then have to be told.
    Signal release_of(const CoreState& core, const Step& step) const {
        if (step.kind == Step::kAwait && core.signals[step.token % kSignals].token == step.token)
            return core.signals[step.token % kSignals];
        if (step.kind != Step::kDepart) return {};
        const RendezvousTime& rendezvous = rendezvous_[step.token];
        return {0, kPipes, rendezvous.call,
                rendezvous.missing ? kPending
                                   : rendezvous.last_arrival + chip_.store_latency_cycles + chip_.meeting_cycles};
    }

    // Takes the step that can start first, until that is a copy which another core's comes before.
    void advance(CoreState& core) {
        while (true) {
            issue(core);
            const Step* first = nullptr;
            double start = 0;
            bool waits = false;
            for (int index = 0; index < kPipes; ++index) {
                const PipeState& pipe = core.pipes[index];
                if (pipe.taken == pipe.issued) continue;
                const auto& slot = pipe.queue[pipe.taken & (kDepths[index] - 1)];
                const double released = release_of(core, *slot.step).time;
                const double ready = std::max({pipe.idle, slot.time, released});
                waits |= released == kPending;
                if (released != kPending && (!first || ready < start)) first = slot.step, start = ready;
            }
            if (!first) {
                core.blocked = waits;
                if (waits || core.block + cores_.size() >= issued_.blocks.size()) return;
                start_block(core, core.block + cores_.size(), core.end() + chip_.block_cycles);
            } else if (first->kind == Step::kCopy && !turns_.empty() && turns_.top().first < start) {
                return turns_.push({start, core.index});
            } else {
                take(core, *first, start);
            }
        }
    }

    void take(CoreState& core, const Step& step, double start) {
        PipeState& pipe = core.pipes[step.pipe];
        double& slot_time = pipe.queue[pipe.taken++ & (kDepths[step.pipe] - 1)].time;
        const double issued = slot_time;
        slot_time = start;
        ledger_.wait(step.pipe, step.call, kScalarPipe, core.pipes[kScalarPipe].last_call, issued - pipe.done);
        if (const Signal release = release_of(core, step); release.time > 0) {
            ledger_.wait(step.pipe, step.call, release.pipe, release.call, start - std::max(issued, pipe.done));
            pipe.released = std::max(pipe.released, release.time);
            if (step.pipe == kScalarPipe) pipe.last_call = step.call;
        }
        const double shown = pipe.done = std::max(start, pipe.done);  // copies in flight overlap, and spans do not
        pipe.idle = start;
        if (Signal& signal = core.signals[step.token % kSignals];
            step.kind == Step::kSignal && signal.token == step.token)
            signal.call = pipe.last_call, signal.time = shown;
        if (step.kind == Step::kArrive) arrive(rendezvous_[step.token], step.call, shown);
        if (step.kind < Step::kWork) return;
        if (step.kind == Step::kOverlapping)
            start = std::max(start, std::max(issued, pipe.released) + chip_.vector_start_cycles);
        pipe.idle = start + duration(core, step);
        pipe.done = std::max(pipe.done, step.kind == Step::kCopy ? copy(core, step, start) : pipe.idle);
        if (step.kind == Step::kThreads)
            pipe.done += step.token * chip_.warp_sector_cycles + step.cycles * chip_.warp_operation_cycles;
        if (is_guessed(core, step)) totals_.guessed += pipe.done - shown;
        pipe.last_call = step.call;
        if (step.pipe != kScalarPipe) ledger_.line(step.pipe, step.call).busy += pipe.done - shown;
        ledger_.span(core.index, step.pipe, step.call, shown, pipe.done);
    }

    // Returns when its last byte lands.
    double copy(CoreState& core, const Step& step, double start) {
        const BlockScript& block = issued_.blocks[core.block];
        const Copy& copy = script_of(core).copies[step.token];
        double& idle = core.pipes[step.pipe].idle;
        idle = std::max(idle, memory_.serve(copy, block.origins[copy.allocation] + copy.offset, core.index, start));
        if (!copy.write && core.cold) idle += chip_.load_start_cycles, core.cold = false;
        return idle + memory_.latency(copy);
    }

    void arrive(RendezvousTime& rendezvous, uint16_t call, double time) {
        if (time > rendezvous.last_arrival) rendezvous.last_arrival = time, rendezvous.call = call;
        if (--rendezvous.missing) return;
        for (CoreState& core : cores_) {
            if (core.blocked) turns_.push({rendezvous.last_arrival, core.index});
            core.blocked = false;
        }
    }

    using Turn = std::pair<double, size_t>;
    const Chip& chip_;
    const Issued& issued_;
    std::vector<RendezvousTime> rendezvous_;
    MemoryModel& memory_;
    Ledger& ledger_;
    Times totals_;
    std::vector<CoreState> cores_;
    std::priority_queue<Turn, std::vector<Turn>, std::greater<>> turns_;
};

}  // namespace bn3dlab::emu
