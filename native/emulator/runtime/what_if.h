// Tries each kind of advice: schedules a launch's steps again, changed as following the advice would change them.
#pragma once
#include "schedule.h"

namespace bn3dlab::emu {

class WhatIf {
public:
    // The kernel's buffers end at `ub_end`.
    WhatIf(const Chip& chip, const Calls& calls, const Issued& issued, int64_t ub_end)
        : chip_(chip), calls_(calls), issued_(issued), cores_(issued.cores(chip)), ub_end_(ub_end) {
        std::vector<double> bytes(cores_);
        double copies = 0;
        std::map<uint16_t, double> by_call;
        for (size_t block = 0; block < issued.blocks.size(); ++block) {
            const Script& script = issued.scripts[issued.blocks[block].script];
            for (const Step& step : script.steps) {
                if (step.kind != Step::kCopy) continue;
                const Copy& copy = script.copies[step.token];
                bytes[block % cores_] += double(copy.run_bytes) * copy.runs;
                wastes_ |= copy.straddles || copy.ragged;
                has_short_runs_ |= copy.runs > 1 && copy.run_bytes < kLongRun;
                tiles_ = std::max(tiles_, ++by_call[step.call] / double(cores_));
                ++copies;
            }
        }
        double total = 0, most = 0;
        for (const double own : bytes) total += own, most = std::max(most, own);
        if (copies) copy_bytes_ = total / copies, unevenness_ = most * double(cores_) / total;
    }

    // Members of a JSON object: for each kind that can be followed, the time in microseconds.
    std::string members() const {
        std::string found;
        const auto add = [&](const char* kind, double us) { found += text(R"(,"%s":%.0fe-6)", kind, us * 1e6); };
        const double growth =
            std::min({kLargeCopy / copy_bytes_, double(chip_.ub_bytes / std::max<int64_t>(ub_end_, 1)), tiles_});
        if (tiles_ > 1) add("second_buffer", second_buffer());
        if (growth >= 1.5 || has_short_runs_) add("larger_copies", larger_copies(std::max(growth, 1.0)));
        if (wastes_) add("alignment", aligned());
        if (unevenness_ > 1.03) add("balance", faster_cores(unevenness_, cores_));
        if (const int64_t all = std::min(chip_.cores, int64_t(tiles_ * double(cores_))); all > cores_)
            add("more_cores", faster_cores(double(all) / double(cores_), all));
        add("fewer_calls", fewer_calls());
        add("less_scalar_work", less_scalar_work());
        add("less_arithmetic", less_arithmetic());
        return found.erase(0, 1);
    }

private:
    static constexpr double kLargeCopy = 8192, kLongRun = 512;

    double time_us(const Chip& chip, const Issued& issued) const {
        MemoryModel memory(chip, issued.space);
        Ledger ledger(chip, calls_, cores_, false);
        return Schedule(chip, issued, memory, ledger).run().last / chip.clock_mhz;
    }

    template <class F>
    Issued with_vector_steps(F change) const {
        Issued issued = issued_;
        for (Script& script : issued.scripts) {
            for (Step& step : script.steps) {
                if (step.pipe == kVectorPipe && (step.kind == Step::kWork || step.kind == Step::kOverlapping))
                    change(step);
            }
        }
        return issued;
    }

    // A wait for a buffer to come back from a later pipe becomes the wait that its line made a tile earlier.
    double second_buffer() const {
        Issued issued = issued_;
        for (Script& script : issued.scripts) {
            std::vector<Pipe> signalled_by;
            std::map<std::tuple<uint16_t, Pipe, Pipe>, uint32_t> earlier;
            for (Step& step : script.steps) {
                if (step.kind == Step::kSignal) signalled_by.push_back(step.pipe);
                if (step.kind != Step::kAwait || step.token >= signalled_by.size()) continue;
                const Pipe from = signalled_by[step.token];
                const bool returns = step.pipe == kLoadPipe ? from == kVectorPipe || from == kStorePipe
                                                            : step.pipe == kVectorPipe && from == kStorePipe;
                if (returns)
                    std::swap(step.token, earlier.try_emplace({step.call, step.pipe, from}, ~0u).first->second);
            }
        }
        return time_us(chip_, issued);
    }

    // So many tiles share what each now pays for itself, and the runs are long.
    double larger_copies(double growth) const {
        Chip chip = chip_;
        for (double* each : {&chip.copy_cycles, &chip.latency_cycles, &chip.store_latency_cycles, &chip.issue_cycles,
                             &chip.queue_cycles})
            *each /= growth;
        chip.load_start_cycles += chip_.latency_cycles - chip.latency_cycles;  // the first and the last pay in full
        chip.run_overhead_bytes = chip.ragged_bytes = 0;
        Issued issued = issued_;
        for (Script& script : issued.scripts) {
            for (Copy& copy : script.copies) copy.moved = copy.run_bytes * copy.runs;
        }
        return time_us(chip, issued) + (chip_.store_latency_cycles - chip.store_latency_cycles) / chip.clock_mhz;
    }

    double aligned() const {
        Chip chip = chip_;
        chip.straddle_share = chip.ragged_bytes = 0;
        const int64_t sector = chip.sector_bytes;
        Issued issued = issued_;
        for (BlockScript& block : issued.blocks) {
            for (int64_t& origin : block.origins) origin -= origin % sector;
        }
        for (Script& script : issued.scripts) {
            for (Copy& copy : script.copies)
                copy.offset -= copy.offset % sector, copy.pitch += -copy.pitch & (sector - 1);
        }
        return time_us(chip, issued);
    }

    // A core with less to do is as one that runs faster. The memory stays as fast as it is.
    double faster_cores(double factor, int64_t cores) const {
        Chip chip = chip_;
        chip.clock_mhz *= factor;
        for (double* once : {&chip.fetch_cycles, &chip.fetch_cycles_per_core, &chip.load_start_cycles}) *once *= factor;
        Issued started;
        started.blocks.resize(cores), started.tiling_bytes = issued_.tiling_bytes;
        const double fixed_us = started.fixed_cycles(chip_) / chip_.clock_mhz;
        const double ends_us = (chip_.latency_cycles + chip_.store_latency_cycles) * (1 - 1 / factor) / chip_.clock_mhz;
        return time_us(chip, issued_) - issued_.fixed_cycles(chip) / chip.clock_mhz + fixed_us + ends_us;
    }

    // A quarter as many.
    double fewer_calls() const {
        Chip chip = chip_;
        chip.call_cycles /= 4, chip.vector_start_cycles /= 4;
        return time_us(chip, with_vector_steps([&](Step& step) {
                           const double ends =
                               chip_.vector_drain_cycles + (step.kind == Step::kWork) * chip_.vector_start_cycles;
                           if (step.cycles > ends) step.cycles -= float(0.75 * ends);
                           step.scalar.operations /= 4;
                       }));
    }

    // An eighth as much.
    double less_scalar_work() const {
        Chip chip = chip_;
        chip.scalar_access_cycles /= 8, chip.operation_cycles /= 8;
        Issued issued = issued_;
        for (Script& script : issued.scripts) {
            for (Step& step : script.steps) step.scalar.misses = (step.scalar.misses + 7) / 8;
        }
        return time_us(chip, issued);
    }

    // A quarter less.
    double less_arithmetic() const {
        return time_us(chip_, with_vector_steps([](Step& step) { step.cycles *= 0.75f; }));
    }

    const Chip& chip_;
    const Calls& calls_;
    const Issued& issued_;
    const int64_t cores_, ub_end_;
    double tiles_ = 0;  // for each core: the copies of the line that makes the most
    double copy_bytes_ = kLargeCopy, unevenness_ = 1;
    bool wastes_ = false, has_short_runs_ = false;
};

}  // namespace bn3dlab::emu
