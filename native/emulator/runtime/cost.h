// Turns each block's records into timed steps, and the launch into a report. docs/profiling.md describes the model.
#pragma once
#include <set>
#include <utility>

#include "schedule.h"
#include "vector_cost.h"

namespace bn3dlab::emu {

class CostModel {
public:
    CostModel(const Chip& chip, const Calls& calls, int64_t blocks, bool timeline)
        : vectors(chip),
          chip_(chip),
          cores_(std::min(blocks, chip.cores)),
          open_(cores_),
          blocks_(blocks),
          ledger_(chip, calls, cores_, timeline) {}

    void read(const Record& record) {
        if (record.pipe == kScalarPipe) {
            scalar(record);
        } else if (record.work.form == VectorWork::kThreads) {
            threads(record);
        } else if (record.pipe == kVectorPipe) {
            vector(record);
        } else {
            copy(record, record.transfer, record.pipe == kStorePipe);
            ++ledger_.line(record.pipe, record.call).instructions;
        }
    }

    // Work of S that issues nothing by itself.
    void spend(int64_t block, uint16_t call, double cycles) {
        open(block).unissued += cycles;
        ledger_.line(kScalarPipe, call).busy += cycles;
    }

    // Returns a token for await().
    uint32_t signal(int64_t block, Pipe pipe, uint16_t call) {
        add(block, {Step::kSignal, pipe, call, open(block).signals}, chip_.issue_cycles);
        return open(block).signals++;
    }
    void await(int64_t block, Pipe pipe, uint16_t call, uint32_t token) {
        add(block, {Step::kAwait, pipe, call, token}, chip_.issue_cycles);
    }

    // Where the hardware orders V after V, the vendor's PipeBarrier<PIPE_V> compiles to nothing.
    void part_loops(int64_t block) { open(block).loop_repeats = 0; }

    void arrive(int64_t block, Pipe pipe, uint16_t call, uint32_t rendezvous, int64_t members) {
        if (rendezvous_.size() <= rendezvous) rendezvous_.resize(rendezvous + 1);
        rendezvous_[rendezvous].missing = members;
        add(block, {Step::kArrive, pipe, call, rendezvous}, chip_.issue_cycles);
    }
    void depart(int64_t block, Pipe pipe, uint16_t call, uint32_t rendezvous) {
        add(block, {Step::kDepart, pipe, call, rendezvous}, chip_.issue_cycles);
    }

    void finish_block(int64_t block) {
        Open& done = open(block);
        blocks_[block] = {&*distinct_.insert(done.script).first, done.origins};
        done = {};
    }

    // The launch as JSON.
    std::string finish(Call launch) {
        // Vector cores come in pairs. The published times show no cost for the second of each.
        const int64_t started = std::min(cores_, chip_.cores / 2);
        const double fixed = (chip_.launch_us + chip_.launch_us_per_core * double(started - 1)) * chip_.clock_mhz;
        MemoryModel memory(chip_, space_);
        const std::vector<double> ends = Schedule(chip_, blocks_, rendezvous_, memory, ledger_).run(cores_, fixed);
        std::string finishes;
        double last = 0;
        for (const double end : ends) {
            finishes += text(",%llde-6", ledger_.picoseconds(end));
            last = std::max(last, end);
        }
        const std::string about =
            text(R"("name":%s,"blocks":%zu,"register_instructions":%lld,"simt":%s,)", quoted(launch.name).c_str(),
                 blocks_.size(), whole(vector_total_.instructions), ran_threads_ ? "true" : "false");
        const std::string times = text(R"("time_us":%llde-6,"fixed_us":%llde-6,"finish_us":[%s],)",
                                       ledger_.picoseconds(last), ledger_.picoseconds(fixed), finishes.c_str() + 1);
        const double slots_per_us = (chip_.registers ? chip_.ports : 1) * chip_.clock_mhz * double(chip_.cores);
        const std::string traffic =
            text(R"("traffic":{"hbm_bytes":%lld,"l2_bytes":%lld,"hbm_bytes_per_us":%.0f,"l2_bytes_per_us":%.0f,)"
                 R"("vector_slots":%.0f,"vector_slots_per_us":%.0f,"hbm_cost_bytes":%.0f},)",
                 whole(memory.hbm_bytes), whole(memory.l2_bytes), chip_.gm_bytes_per_us, chip_.l2_bytes_per_us,
                 vector_total_.slots, slots_per_us, memory.hbm_cost_bytes);
        return R"({"launch":{)" + about + times + traffic + ledger_.members() + "}}";
    }

    VectorModel vectors;

private:
    static constexpr int64_t kScalarLine = 64, kScalarLines = 256, kUnset = -1;

    // A block that is running.
    struct Open {
        Script script;
        std::vector<int64_t> origins, scalar_lines;
        uint32_t signals = 0;
        double unissued = 0;
        int64_t loop_repeats = 0, loop_target = 0;  // of the last step, if another call can join its loop
        bool read_ub = false;                       // by S, since the last vector call
    };

    Open& open(int64_t block) { return open_[block % cores_]; }

    void add(int64_t block, Step step, double issue) {
        spend(block, step.call, issue);
        Open& now = open(block);
        step.issue = float(std::exchange(now.unissued, 0));
        now.loop_repeats = 0;
        now.script.steps.push_back(step);
    }

    // The model lays the allocations end to end, so that the time does not depend on where the host put them.
    std::pair<uint16_t, int64_t> locate(const Transfer& transfer) {
        constexpr int64_t kPage = 1 << 13;
        const auto [known, is_new] =
            allocations_.try_emplace(transfer.allocation, uint16_t(allocations_.size()), space_);
        if (is_new) space_ += (transfer.allocation_bytes / kPage + 1) * kPage;
        return {known->second.first, known->second.second + transfer.first};
    }

    // In GM, a line that the scalar unit has not cached takes as long as any load.
    void scalar(const Record& record) {
        Open& now = open(record.core);
        double cycles = chip_.scalar_access_cycles;
        if (record.transfer.runs) {
            const int64_t line = locate(record.transfer).second / kScalarLine;
            now.scalar_lines.resize(kScalarLines, kUnset);
            if (std::exchange(now.scalar_lines[uint64_t(line) % (kScalarLines - 1)], line) != line)
                cycles += chip_.latency_cycles;
        } else {
            now.read_ub = true;
        }
        std::vector<Step>& steps = now.script.steps;
        if (steps.empty() || steps.back().kind != Step::kWork || steps.back().pipe != kScalarPipe ||
            steps.back().cycles > 1e6)
            add(record.core, {Step::kWork, kScalarPipe, record.call}, 0);
        steps.back().cycles += float(cycles);
        Ledger::Line& line = ledger_.line(kScalarPipe, record.call);
        ++line.instructions;
        line.busy += cycles;
    }

    // The compiler fuses lane-wise calls of one length that follow each other. A call starts up while the one before
    // runs, unless S has just fetched its arguments from UB.
    void vector(const Record& record) {
        const VectorWork& work = record.work;
        if (work.form == VectorWork::kSequel) return;
        Open& now = open(record.core);
        const bool can_fuse = chip_.registers && work.form == VectorWork::kLanewise && work.demand.unit < kShuffle;
        Fusion fused;
        if (can_fuse && work.repeats == now.loop_repeats) {
            fused = {true, false, work.target.first == now.loop_target};
            for (int n = 0; n < work.known_sources; ++n) fused.load |= work.sources[n].first == now.loop_target;
        }
        const bool overlaps = !std::exchange(now.read_ub, false) && chip_.registers;
        const VectorCost cost = work.form == VectorWork::kFunction ? work.scheduled : vectors.call(work, fused);
        const double ends = fused.loop ? 0 : chip_.vector_drain_cycles + (overlaps ? 0 : chip_.vector_start_cycles);
        vector_total_ += cost;
        ++ledger_.line(kVectorPipe, record.call).instructions;
        add(record.core,
            {overlaps ? Step::kOverlapping : Step::kWork, kVectorPipe, record.call, 0, float(cost.cycles + ends)},
            chip_.call_cycles);
        if (can_fuse) now.loop_repeats = work.repeats, now.loop_target = work.target.first;
    }

    // These cycles are guesses: no published time stands behind them. Arithmetic is not seen, so each access of a warp
    // stands for that around it. The sectors that the threads touch in GM then pass as a copy's do.
    void threads(const Record& record) {
        constexpr double kStart = 200, kWarp = 4, kAccess = 8, kWait = 4, kLanes = 32, kAtomicOfOneLane = 2;
        const ThreadWork& work = record.threads;
        const double of_warps = (kWarp * work.threads + kAccess * work.accesses + kWait * work.waits) / kLanes;
        const double cycles = kStart + of_warps + kAtomicOfOneLane * work.atomics;
        ran_threads_ = true;
        ++ledger_.line(kVectorPipe, record.call).instructions;
        add(record.core, {Step::kWork, kVectorPipe, record.call, 0, float(cycles)}, chip_.call_cycles);
        for (const Traffic& traffic : record.traffic) copy(record, traffic.transfer, traffic.write);
    }

    void copy(const Record& record, const Transfer& transfer, bool write) {
        Open& now = open(record.core);
        const auto [allocation, address] = locate(transfer);
        if (now.origins.size() <= allocation) now.origins.resize(allocation + 1, kUnset);
        if (now.origins[allocation] == kUnset) now.origins[allocation] = address;
        const int64_t runs = std::max<int64_t>(transfer.runs, 1);
        now.script.copies.push_back(
            {address - now.origins[allocation], (transfer.last - transfer.first) / std::max<int64_t>(runs - 1, 1),
             uint32_t(std::max<int64_t>(transfer.bytes / runs, 1)), uint32_t(runs), uint32_t(transfer.moved),
             uint32_t(transfer.straddles), allocation, write, transfer.bypass});
        const double nddma_rate = chip_.nddma_rate + chip_.nddma_shared_rate / double(cores_);
        const double cycles = transfer.expanded
                                  ? chip_.nddma_cycles + double(transfer.expanded) / nddma_rate
                                  : chip_.copy_cycles + double(transfer.moved) / chip_.pipe_bytes_per_cycle;
        add(record.core, {Step::kCopy, record.pipe, record.call, uint32_t(now.script.copies.size() - 1), float(cycles)},
            chip_.issue_cycles);
        Ledger::Line& line = ledger_.line(record.pipe, record.call);
        line.bytes += transfer.bytes;
        line.runs += runs;
        line.moved += double(transfer.moved) + double(transfer.straddles * chip_.line_bytes) * chip_.straddle_share;
    }

    const Chip& chip_;
    const int64_t cores_;
    std::vector<Open> open_;
    std::set<Script> distinct_;
    std::vector<BlockScript> blocks_;
    std::vector<RendezvousTime> rendezvous_;
    std::map<int64_t, std::pair<uint16_t, int64_t>> allocations_;  // by their starts: a number, and a place
    int64_t space_ = 0;
    Ledger ledger_;
    VectorCost vector_total_;
    bool ran_threads_ = false;
};

}  // namespace bn3dlab::emu
