// Schedules each block's instructions on its four pipes. docs/emulator.md describes the model.
#pragma once
#include <algorithm>
#include <cmath>

#include "chip.h"
#include "report.h"

namespace bn3dlab::emu {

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

class CostModel {
public:
    CostModel(const Chip& chip, int64_t blocks) : chip_(chip), cores_(std::min(blocks, chip.cores)), blocks_(blocks) {}

    // Most blocks issue the same steps as some other, and then share them.
    void finish_block(int64_t block) {
        blocks_[block] = &*distinct_.insert(steps_).first;
        steps_.clear();
    }

    // Returns a token for await().
    uint32_t signal(Pipe pipe) {
        steps_.push_back({kSignal, pipe});
        return uint32_t(steps_.size() - 1);
    }
    void await(Pipe pipe, uint32_t token) { steps_.push_back({kAwait, pipe, 0, 0, 0, token}); }

    void scalar(uint16_t call) {
        ++totals_[kScalarPipe].instructions;
        if (steps_.empty() || steps_.back().kind != kWork || steps_.back().pipe != kScalarPipe ||
            steps_.back().cycles > 1e6) {
            steps_.push_back({kWork, kScalarPipe, call});
        }
        steps_.back().cycles += float(chip_.scalar_access_cycles);
    }

    void vector(uint16_t call, const VectorWork& work) {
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
        steps_.push_back({kWork, kVectorPipe, call, float(chip_.vector_start_cycles + busy + barriers)});
    }

    void copy(Pipe pipe, uint16_t call, const Transfer& transfer) {
        const double nddma_rate = chip_.nddma_rate + chip_.nddma_shared_rate / double(cores_);
        const double cycles = transfer.expanded
                                  ? chip_.nddma_cycles + double(transfer.expanded) / nddma_rate
                                  : chip_.copy_cycles + double(transfer.moved) / chip_.pipe_bytes_per_cycle;
        const double traffic = double(transfer.moved) + double(transfer.runs) * chip_.run_overhead_bytes;
        const bool cached_write = pipe == kStorePipe && !transfer.bypass;
        if (!transfer.bypass) (cached_write ? cached_writes_ : cached_reads_) += double(transfer.bytes);
        ++totals_[pipe].instructions;
        totals_[pipe].bytes += transfer.bytes;
        steps_.push_back({cached_write ? kCachedWrite : kCopy, pipe, call, float(cycles), float(traffic)});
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
        for (size_t block = 0; block < blocks_.size(); ++block) {
            const size_t core = block % cores_;
            // Cores share the bandwidth evenly, and one with less to move gives its share up sooner.
            double sharers = 0;
            for (double other : traffic) sharers += other < traffic[core] ? other / traffic[core] : 1;
            free_at[core] = schedule(*blocks_[block], core, free_at[core], block == core,
                                     sharers * chip_.clock_mhz / chip_.gm_bytes_per_us, timeline ? &calls : nullptr);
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
    enum Kind : uint8_t { kSignal, kAwait, kWork, kCopy, kCachedWrite };

    struct Step {
        Kind kind;
        Pipe pipe;
        uint16_t call = 0;
        float cycles = 0, traffic = 0;  // on its pipe, and in GM bytes
        uint32_t token = 0;

        auto fields() const { return std::tie(kind, pipe, call, cycles, traffic, token); }
        bool operator<(const Step& other) const { return fields() < other.fields(); }
    };

    struct Totals {
        int64_t instructions = 0, bytes = 0;
        double busy = 0;
    };

    long long picoseconds(double cycles) const { return std::llround(cycles / chip_.clock_mhz * 1e6); }

    // Always takes the step that can start first, so that loads and stores get the core's share of GM in order of time.
    double schedule(const std::vector<Step>& steps, size_t core, double begin, bool cold, double cycles_per_byte,
                    const Calls* calls) {
        constexpr double kPending = -1;
        // When S has issued each step, and when each signal fires. S passes over every step, and waits only at its own.
        std::vector<double> issued(steps.size(), kPending), fired(steps.size(), kPending);
        size_t head[kPipes] = {};
        double idle[kPipes], done[kPipes], memory_idle = begin;
        std::fill_n(idle, kPipes, begin);
        std::fill_n(done, kPipes, begin);
        double start_up[kPipes] = {0, 0, cold ? chip_.load_start_cycles : 0, cold ? chip_.store_start_cycles : 0};
        for (;;) {
            for (size_t& at = head[kScalarPipe]; at < steps.size() && issued[at] == kPending; ++at) {
                issued[at] = idle[kScalarPipe] += chip_.issue_cycles;
                if (steps[at].pipe == kScalarPipe) break;
            }
            int pipe = -1;
            double start = 0;
            for (int other = 0; other < kPipes; ++other) {
                size_t& at = head[other];
                while (other != kScalarPipe && at < steps.size() && steps[at].pipe != other) ++at;
                if (at == steps.size() || issued[at] == kPending) continue;
                const double released = steps[at].kind == kAwait ? fired[steps[at].token] : 0;
                const double ready = std::max({idle[other], issued[at], released});
                if (released != kPending && (pipe < 0 || ready < start)) pipe = other, start = ready;
            }
            if (pipe < 0) return std::max(*std::max_element(done, done + kPipes), idle[kScalarPipe]);

            const size_t at = head[pipe]++;
            const Step& step = steps[at];
            idle[pipe] = start;
            if (step.kind == kSignal) fired[at] = std::max(start, done[pipe]);
            if (step.kind < kWork) continue;
            idle[pipe] += step.cycles;
            if (step.kind != kWork) {
                memory_idle = std::max(memory_idle, start) +
                              step.traffic * cycles_per_byte * (step.kind == kCachedWrite ? write_weight_ : 1);
                idle[pipe] = std::max(idle[pipe], memory_idle) + start_up[pipe];
                start_up[pipe] = 0;
            }
            const double shown = std::max(start, done[pipe]);  // copies in flight overlap, and spans do not
            done[pipe] = idle[pipe] + (step.kind == kWork ? 0 : chip_.latency_cycles);
            totals_[pipe].busy += done[pipe] - shown;
            if (calls) {
                const Call call = (*calls)[step.call];
                spans_ += text("%s[%zu,\"%s\",%lld,%lld,%s,%d]", spans_.empty() ? "" : ",", core, kPipeNames[pipe],
                               picoseconds(shown), picoseconds(done[pipe]), quoted(call.name).c_str(), call.site.line);
            }
        }
    }

    const Chip& chip_;
    int64_t cores_;
    std::vector<Step> steps_;  // of the running block
    std::set<std::vector<Step>> distinct_;
    std::vector<const std::vector<Step>*> blocks_;
    Totals totals_[kPipes];
    int64_t register_instructions_ = 0;
    double cached_reads_ = 0, cached_writes_ = 0, write_weight_ = 1;
    std::string spans_;
};

}  // namespace bn3dlab::emu
