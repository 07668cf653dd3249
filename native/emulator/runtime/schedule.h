// Plays the steps of all blocks on their cores' pipes, with the copies in one order of time.
#pragma once
#include <string.h>

#include <queue>

#include "ledger.h"
#include "memory_cost.h"

namespace bn3dlab::emu {

struct Step {
    // The start-up of kOverlapping work can pass while the pipe's previous instruction runs.
    enum Kind : uint8_t { kSignal, kAwait, kArrive, kDepart, kWork, kOverlapping, kCopy };
    Kind kind;
    Pipe pipe;
    uint16_t call;
    uint32_t token = 0;  // the number of a signal, a rendezvous or a copy
    float cycles = 0;    // on its pipe
    float issue = 0;     // on S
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
    static_assert(sizeof(Step) == 16 && sizeof(Copy) == 40, "padding would upset the comparison");
    template <class T>
    static int compare(const std::vector<T>& a, const std::vector<T>& b) {
        if (a.size() != b.size()) return a.size() < b.size() ? -1 : 1;
        return a.empty() ? 0 : memcmp(a.data(), b.data(), a.size() * sizeof(T));
    }
};

struct BlockScript {
    const Script* script = nullptr;
    std::vector<int64_t> origins;  // for each allocation, the address that its copies count from
};

struct RendezvousTime {
    int64_t missing = 0;
    double last_arrival = 0;
    uint16_t call = 0;
};

class Schedule {
public:
    Schedule(const Chip& chip, const std::vector<BlockScript>& blocks, std::vector<RendezvousTime>& rendezvous,
             MemoryModel& memory, Ledger& ledger)
        : chip_(chip), blocks_(blocks), rendezvous_(rendezvous), memory_(memory), ledger_(ledger) {}

    // Returns when each core ends.
    std::vector<double> run(size_t count, double begin) {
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
        std::vector<double> ends;
        for (const CoreState& core : cores_) ends.push_back(core.end());
        return ends;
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

    // S passes over every step, and waits only at its own.
    void issue(CoreState& core) {
        const std::vector<Step>& steps = blocks_[core.block].script->steps;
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
            slot = {&step, scalar.done = scalar.idle += step.issue};
            if (step.kind == Step::kSignal) core.signals[step.token % kSignals] = {step.token, step.pipe, 0, kPending};
        }
    }

    // A cross-core flag is taken to travel as long as a store.
    Signal release_of(const CoreState& core, const Step& step) const {
        if (step.kind == Step::kAwait && core.signals[step.token % kSignals].token == step.token)
            return core.signals[step.token % kSignals];
        if (step.kind != Step::kDepart) return {};
        const RendezvousTime& rendezvous = rendezvous_[step.token];
        return {0, kPipes, rendezvous.call,
                rendezvous.missing ? kPending : rendezvous.last_arrival + chip_.store_latency_cycles};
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
                if (waits || core.block + cores_.size() >= blocks_.size()) return;
                start_block(core, core.block + cores_.size(), core.end());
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
        pipe.idle = start + step.cycles;
        pipe.done = std::max(pipe.done, step.kind == Step::kCopy ? copy(core, step, start) : pipe.idle);
        pipe.last_call = step.call;
        if (step.pipe != kScalarPipe) ledger_.line(step.pipe, step.call).busy += pipe.done - shown;
        ledger_.span(core.index, step.pipe, step.call, shown, pipe.done);
    }

    // Returns when its last byte lands.
    double copy(CoreState& core, const Step& step, double start) {
        const BlockScript& block = blocks_[core.block];
        const Copy& copy = block.script->copies[step.token];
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
    const std::vector<BlockScript>& blocks_;
    std::vector<RendezvousTime>& rendezvous_;
    MemoryModel& memory_;
    Ledger& ledger_;
    std::vector<CoreState> cores_;
    std::priority_queue<Turn, std::vector<Turn>, std::greater<>> turns_;
};

}  // namespace bn3dlab::emu
