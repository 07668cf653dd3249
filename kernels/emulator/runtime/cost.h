// Schedules each block's instructions on its four pipes. docs/emulator.md describes the model.
#pragma once
#include <string.h>

#include <algorithm>
#include <set>

#include "record.h"

namespace bn3dlab::emu {

class CostModel {
public:
    CostModel(const Chip& chip, int64_t blocks)
        : chip_(chip), cores_(std::min(blocks, chip.cores)), open_(cores_), blocks_(blocks) {}

    void read(const Record& record) {
        Steps& steps = steps_of(record.core);
        if (record.pipe == kScalarPipe) {
            scalar(steps, record.call);
        } else if (record.pipe == kVectorPipe) {
            vector(steps, record.call, record.work);
        } else {
            copy(steps, record.pipe, record.call, record.transfer);
        }
    }

    // Returns a token for await().
    uint32_t signal(int64_t block, Pipe pipe) { return add(block, {kSignal, pipe}); }
    void await(int64_t block, Pipe pipe, uint32_t token) { add(block, {kAwait, pipe, 0, 0, 0, token}); }

    void arrive(int64_t block, Pipe pipe, uint32_t meeting, int64_t members) {
        if (meetings_.size() <= meeting) meetings_.resize(meeting + 1);
        meetings_[meeting].missing = members;
        add(block, {kArrive, pipe, 0, 0, 0, meeting});
    }
    void depart(int64_t block, Pipe pipe, uint32_t meeting) { add(block, {kDepart, pipe, 0, 0, 0, meeting}); }

    // Most blocks issue the same steps as some other, and then share them.
    void finish_block(int64_t block) {
        blocks_[block] = &*distinct_.insert(steps_of(block)).first;
        steps_of(block) = Steps();
    }

    // The launch as JSON, with times in picoseconds: whole numbers print alike in every locale.
    std::string finish(Call launch, const Calls& calls, bool timeline) {
        // L2 starts cold. Cached reads fill it first, and it absorbs as much of the writes as still fits.
        const double absorbed =
            cached_writes_ ? std::clamp((chip_.l2_bytes - cached_reads_) / cached_writes_, 0.0, 1.0) : 0;
        write_weight_ = 1 - absorbed + absorbed * chip_.gm_bytes_per_us / chip_.l2_bytes_per_us;
        std::vector<double> traffic(cores_),
            free_at(cores_, (chip_.launch_us + chip_.launch_us_per_core * double(cores_ - 1)) * chip_.clock_mhz);
        for (size_t block = 0; block < blocks_.size(); ++block) {
            for (const Step& step : *blocks_[block]) traffic[block % cores_] += step.traffic;
        }
        // Only blocks that all run at one time can wait for each other, so those of the first wave take turns.
        std::vector<Schedule> waiting;
        for (size_t block = 0; block < blocks_.size(); ++block) {
            const size_t core = block % cores_;
            // Cores share the bandwidth evenly, and one with less to move gives its share up sooner.
            double sharers = 0;
            for (double other : traffic) sharers += other < traffic[core] ? other / traffic[core] : 1;
            Schedule next = plan(*blocks_[block], core, free_at[core], block == core,
                                 sharers * chip_.clock_mhz / chip_.gm_bytes_per_us);
            advance(next, timeline ? &calls : nullptr);
            free_at[core] = next.end();
            if (!meetings_.empty()) waiting.push_back(std::move(next));
        }
        for (bool moved = true; moved;) {
            moved = false;
            for (Schedule& next : waiting) {
                moved |= advance(next, timeline ? &calls : nullptr);
                free_at[next.core] = next.end();
            }
        }
        std::string pipes;
        for (int pipe = 0; pipe < kPipes; ++pipe) {
            pipes +=
                text("%s\"%s\":[%lld,%lld,%lld]", pipe ? "," : "", kPipeNames[pipe], whole(totals_[pipe].instructions),
                     whole(totals_[pipe].bytes), picoseconds(totals_[pipe].busy / double(cores_)));
        }
        return text(
                   "{\"launch\":{\"name\":%s,\"blocks\":%zu,\"time\":%lld,\"register_instructions\":%lld,\"pipes\":{%s}"
                   ",\"spans\":[",
                   quoted(launch.name).c_str(), blocks_.size(),
                   picoseconds(*std::max_element(free_at.begin(), free_at.end())), whole(register_instructions_),
                   pipes.c_str()) +
               spans_ + "]}}\n";
    }

private:
    enum Kind : uint8_t { kSignal, kAwait, kArrive, kDepart, kWork, kCopy, kCachedWrite };

    struct Step {
        Kind kind;
        Pipe pipe;
        uint16_t call = 0;
        float cycles = 0, traffic = 0;  // on its pipe, and in GM bytes
        uint32_t token = 0;

        bool operator<(const Step& other) const { return memcmp(this, &other, sizeof other) < 0; }
    };
    static_assert(sizeof(Step) == 16, "padding would upset the comparison");
    using Steps = std::vector<Step>;

    struct MeetingTime {
        int64_t missing = 0;
        double last_arrival = 0;
    };

    static constexpr double kPending = -1;

    // How far one block has got.
    struct Schedule {
        const Steps* steps;
        size_t core;
        double cycles_per_byte, memory_idle;
        // When S has issued each step, and when each signal fires. S passes over every step, and waits only at its own.
        std::vector<double> issued, fired;
        size_t head[kPipes];
        double idle[kPipes], done[kPipes], start_up[kPipes];

        double end() const { return std::max(*std::max_element(done, done + kPipes), idle[kScalarPipe]); }
    };

    struct Totals {
        int64_t instructions = 0, bytes = 0;
        double busy = 0;
    };

    long long picoseconds(double cycles) const { return __builtin_llround(cycles / chip_.clock_mhz * 1e6); }

    Steps& steps_of(int64_t block) { return open_[block % cores_]; }

    uint32_t add(int64_t block, const Step& step) {
        steps_of(block).push_back(step);
        return uint32_t(steps_of(block).size() - 1);
    }

    void scalar(Steps& steps, uint16_t call) {
        ++totals_[kScalarPipe].instructions;
        if (steps.empty() || steps.back().kind != kWork || steps.back().pipe != kScalarPipe ||
            steps.back().cycles > 1e6) {
            steps.push_back({kWork, kScalarPipe, call});
        }
        steps.back().cycles += float(chip_.scalar_access_cycles);
    }

    void vector(Steps& steps, uint16_t call, const VectorWork& work) {
        double slots[kUnits], arithmetic = 0;
        for (int unit = 0; unit < kUnits; ++unit) {
            slots[unit] = double(work.counts[unit]) * chip_.slots[unit];
            if (unit < kLoad) arithmetic += slots[unit];
            if (chip_.registers) register_instructions_ += work.counts[unit];
        }
        const double accesses = slots[kLoad] + slots[kStore] + slots[kGather], chain = work.longest_chain;
        // Without registers a call streams from UB to UB, and even a plain copy takes a cycle for each repeat.
        const double busy =
            chip_.registers
                ? std::max({std::max(arithmetic, accesses) / chip_.vector_issue_width, slots[kStore], chain})
                : std::max(arithmetic, double(work.counts[kStore])) + chain;
        const double barriers = double(work.counts[kBarrier]) * chip_.latency[kBarrier];
        ++totals_[kVectorPipe].instructions;
        steps.push_back({kWork, kVectorPipe, call, float(chip_.vector_start_cycles + busy + barriers)});
    }

    void copy(Steps& steps, Pipe pipe, uint16_t call, const Transfer& transfer) {
        const double nddma_rate = chip_.nddma_rate + chip_.nddma_shared_rate / double(cores_);
        const double cycles = transfer.expanded
                                  ? chip_.nddma_cycles + double(transfer.expanded) / nddma_rate
                                  : chip_.copy_cycles + double(transfer.moved) / chip_.pipe_bytes_per_cycle;
        const double traffic = double(transfer.moved) + double(transfer.runs) * chip_.run_overhead_bytes;
        const bool cached_write = pipe == kStorePipe && !transfer.bypass;
        if (!transfer.bypass) (cached_write ? cached_writes_ : cached_reads_) += double(transfer.bytes);
        ++totals_[pipe].instructions;
        totals_[pipe].bytes += transfer.bytes;
        steps.push_back({cached_write ? kCachedWrite : kCopy, pipe, call, float(cycles), float(traffic)});
    }

    Schedule plan(const Steps& steps, size_t core, double begin, bool cold, double cycles_per_byte) const {
        const std::vector<double> pending(steps.size(), kPending);
        return {&steps,
                core,
                cycles_per_byte,
                begin,
                pending,
                pending,
                {},
                {begin, begin, begin, begin},
                {begin, begin, begin, begin},
                {0, 0, cold ? chip_.load_start_cycles : 0, cold ? chip_.store_start_cycles : 0}};
    }

    // A cross-core flag is taken to travel as long as a copy's last byte.
    double release_time(const Schedule& s, const Step& step) const {
        if (step.kind == kAwait) return s.fired[step.token];
        if (step.kind != kDepart) return 0;
        const MeetingTime& meeting = meetings_[step.token];
        return meeting.missing ? kPending : meeting.last_arrival + chip_.latency_cycles;
    }

    // Always takes the step that can start first, so that loads and stores get the core's share of GM in order of time.
    // Returns whether it took any.
    bool advance(Schedule& s, const Calls* calls) {
        const Steps& steps = *s.steps;
        for (bool moved = false;; moved = true) {
            for (size_t& at = s.head[kScalarPipe]; at < steps.size() && s.issued[at] == kPending; ++at) {
                s.issued[at] = s.idle[kScalarPipe] += chip_.issue_cycles;
                if (steps[at].pipe == kScalarPipe) break;
            }
            int pipe = -1;
            double start = 0;
            for (int other = 0; other < kPipes; ++other) {
                size_t& at = s.head[other];
                while (other != kScalarPipe && at < steps.size() && steps[at].pipe != other) ++at;
                if (at == steps.size() || s.issued[at] == kPending) continue;
                const double released = release_time(s, steps[at]);
                const double ready = std::max(std::max(s.idle[other], s.issued[at]), released);
                if (released != kPending && (pipe < 0 || ready < start)) pipe = other, start = ready;
            }
            if (pipe < 0) return moved;
            take(s, pipe, start, calls);
        }
    }

    void take(Schedule& s, int pipe, double start, const Calls* calls) {
        const size_t at = s.head[pipe]++;
        const Step& step = (*s.steps)[at];
        const double shown = std::max(start, s.done[pipe]);  // copies in flight overlap, and spans do not
        s.idle[pipe] = start;
        if (step.kind == kSignal) s.fired[at] = shown;
        if (step.kind == kArrive) {
            --meetings_[step.token].missing;
            meetings_[step.token].last_arrival = std::max(meetings_[step.token].last_arrival, shown);
        }
        if (step.kind < kWork) return;
        s.idle[pipe] += step.cycles;
        if (step.kind != kWork) {
            s.memory_idle = std::max(s.memory_idle, start) +
                            step.traffic * s.cycles_per_byte * (step.kind == kCachedWrite ? write_weight_ : 1);
            s.idle[pipe] = std::max(s.idle[pipe], s.memory_idle) + s.start_up[pipe];
            s.start_up[pipe] = 0;
        }
        s.done[pipe] = s.idle[pipe] + (step.kind == kWork ? 0 : chip_.latency_cycles);
        totals_[pipe].busy += s.done[pipe] - shown;
        if (!calls) return;
        const Call call = (*calls)[step.call];
        spans_ += text("%s[%zu,\"%s\",%lld,%lld,%s,%d]", spans_.empty() ? "" : ",", s.core, kPipeNames[pipe],
                       picoseconds(shown), picoseconds(s.done[pipe]), quoted(call.name).c_str(), call.site.line);
    }

    const Chip& chip_;
    int64_t cores_;
    std::vector<Steps> open_;  // of the running blocks
    std::set<Steps> distinct_;
    std::vector<const Steps*> blocks_;
    std::vector<MeetingTime> meetings_;
    Totals totals_[kPipes];
    int64_t register_instructions_ = 0;
    double cached_reads_ = 0, cached_writes_ = 0, write_weight_ = 1;
    std::string spans_;
};

}  // namespace bn3dlab::emu
