// Turns each block's records into timed steps, and the launch into a report. docs/profiling.md describes the model.
#pragma once
#include <stdlib.h>

#include <utility>

#include "bits.h"
#include "recording.h"
#include "vector_cost.h"
#include "what_if.h"

namespace bn3dlab::emu {

class CostModel {
public:
    CostModel(const Chip& chip, const Calls& calls, int64_t blocks, bool timeline)
        : vectors(chip),
          chip_(chip),
          calls_(calls),
          cores_(std::min(blocks, chip.cores)),
          open_(cores_),
          ledger_(chip, calls, cores_, timeline) {
        issued_.blocks.resize(blocks);
    }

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

    void queue_call(int64_t block, uint16_t call) {
        ++open(block).unissued.queue_calls;
        book(block, call, chip_.queue_cycles);
    }

    // One pass through a block of the source. The `number` tells it from the others.
    void compute(int64_t block, size_t number, int operations, int instructions) {
        Open& now = open(block);
        now.unbooked += operations;
        if (is_new(block, now.ran_blocks, number)) now.unissued.new_operations += float(instructions);
    }

    void copy_tiling(int64_t bytes) { issued_.tiling_bytes = std::max(issued_.tiling_bytes, bytes); }

    void take_ub(int64_t end, int64_t single_bytes) {
        ub_end_ = std::max(ub_end_, end), single_bytes_ = std::max(single_bytes_, single_bytes);
    }

    // Returns a token for await().
    uint32_t signal(int64_t block, Pipe pipe, uint16_t call) {
        add(block, {Step::kSignal, pipe, call, open(block).signals});
        return open(block).signals++;
    }
    void await(int64_t block, Pipe pipe, uint16_t call, uint32_t token) {
        add(block, {Step::kAwait, pipe, call, token});
    }

    // Where the hardware orders V after V, the vendor's PipeBarrier<PIPE_V> compiles to nothing.
    void part_loops(int64_t block) { open(block).loop_repeats = 0; }

    void arrive(int64_t block, Pipe pipe, uint16_t call, uint32_t rendezvous, int64_t members) {
        if (issued_.rendezvous.size() <= rendezvous) issued_.rendezvous.resize(rendezvous + 1);
        issued_.rendezvous[rendezvous].missing = members;
        add(block, {Step::kArrive, pipe, call, rendezvous});
    }
    void depart(int64_t block, Pipe pipe, uint16_t call, uint32_t rendezvous) {
        add(block, {Step::kDepart, pipe, call, rendezvous});
    }

    void finish_block(int64_t block) {
        Open& done = open(block);
        if (done.unbooked || done.operations) add(block, {Step::kWork, kScalarPipe, done.last_call});
        issued_.blocks[block] = {distinct_.try_emplace(std::move(done.script), distinct_.size()).first->second,
                                 done.origins};
        done = {};
    }

    // The launch as JSON.
    std::string finish(Call launch) {
        issued_.scripts.resize(distinct_.size());
        while (!distinct_.empty()) {
            auto entry = distinct_.extract(distinct_.begin());
            issued_.scripts[entry.mapped()] = std::move(entry.key());
        }
        if (const char* path = getenv("BN3DLAB_EMULATOR_RECORDING")) write_recording(issued_, path);
        MemoryModel memory(chip_, issued_.space);
        const Schedule::Times cycles = Schedule(chip_, issued_, memory, ledger_).run();
        std::string finishes;
        for (const double end : cycles.ends) finishes += text(",%llde-6", ledger_.picoseconds(end));
        const std::string about =
            text(R"("name":%s,"blocks":%zu,"register_instructions":%lld,"simt":%s,)", quoted(launch.name).c_str(),
                 issued_.blocks.size(), whole(vector_total_.instructions), ran_threads_ ? "true" : "false");
        const std::string times =
            text(R"("time_us":%llde-6,"fixed_us":%llde-6,"fetch_us":%llde-6,"guessed_us":%llde-6,"finish_us":[%s],)",
                 ledger_.picoseconds(cycles.last), ledger_.picoseconds(cycles.fixed), ledger_.picoseconds(cycles.fetch),
                 ledger_.picoseconds(cycles.guessed), finishes.c_str() + 1);
        const double slots_per_us = (chip_.registers ? chip_.ports : 1) * chip_.clock_mhz * double(chip_.cores);
        const std::string traffic =
            text(R"("traffic":{"hbm_bytes":%lld,"l2_bytes":%lld,"hbm_bytes_per_us":%.0f,"l2_bytes_per_us":%.0f,)"
                 R"("vector_slots":%.0f,"vector_slots_per_us":%.0f,"hbm_cost_bytes":%.0f},)",
                 whole(memory.hbm_bytes), whole(memory.l2_bytes), chip_.gm_bytes_per_us, chip_.l2_bytes_per_us,
                 vector_total_.slots, slots_per_us, memory.hbm_cost_bytes);
        const std::string tried = chip_.advises && cores_ ? WhatIf(chip_, calls_, issued_, ub_end_).members() : "";
        const std::string advice = text(R"("ub_bytes":%lld,"single_bytes":%lld,"what_if_us":{%s},)", whole(ub_end_),
                                        whole(single_bytes_), tried.c_str());
        return R"({"launch":{)" + about + times + traffic + advice + ledger_.members() + "}}";
    }

    VectorModel vectors;

private:
    static constexpr int64_t kScalarLine = 64, kScalarLines = 256, kUnset = -1;

    // A block that is running.
    struct Open {
        Script script;
        std::vector<int64_t> origins, scalar_lines;
        uint32_t signals = 0;
        ScalarWork unissued;
        int64_t operations = 0, unbooked = 0;  // since the last step: those that the ledger has, and the others
        std::vector<char> ran_blocks, ran_calls;
        uint16_t last_call = 0;
        int64_t loop_repeats = 0, loop_target = 0;  // of the last step, if another call can join its loop
        bool read_ub = false;                       // by S, since the last vector call
    };

    Open& open(int64_t block) { return open_[block < cores_ ? block : block % cores_]; }

    // A core's later blocks find the code in its cache.
    bool is_new(int64_t block, std::vector<char>& ran, size_t number) const {
        if (block >= cores_ || (number < ran.size() && ran[number])) return false;
        ran.resize(std::max(ran.size(), number + 1));
        ran[number] = true;
        return true;
    }

    // Arithmetic counts to the line of the call that follows it.
    void book(int64_t block, uint16_t call, double cycles) {
        Open& now = open(block);
        ledger_.line(kScalarPipe, call).busy += cycles + double(now.unbooked) * chip_.operation_cycles;
        now.operations += std::exchange(now.unbooked, 0);
        now.unissued.new_calls += is_new(block, now.ran_calls, call);
        now.last_call = call;
    }

    INLINED void add(int64_t block, const Step& given) {
        book(block, given.call, given.issue_cycles(chip_));
        Open& now = open(block);
        Step& step = now.script.steps.emplace_back();  // in place, as in Core::touch()
        step.kind = given.kind, step.pipe = given.pipe, step.call = given.call;
        step.token = given.token, step.cycles = given.cycles;
        step.scalar = std::exchange(now.unissued, {});
        step.scalar.operations = float(std::exchange(now.operations, 0));
        now.loop_repeats = 0;
    }

    // The model lays the allocations end to end, so that the time does not depend on where the host put them.
    std::pair<uint16_t, int64_t> locate(const Transfer& transfer) {
        constexpr int64_t kPage = 1 << 13;
        const auto [known, is_new] =
            allocations_.try_emplace(transfer.allocation, uint16_t(allocations_.size()), issued_.space);
        if (is_new) issued_.space += (transfer.allocation_bytes / kPage + 1) * kPage;
        return {known->second.first, known->second.second + transfer.first};
    }

    void scalar(const Record& record) {
        Open& now = open(record.core);
        bool misses = false;
        if (record.transfer.runs) {
            const int64_t line = locate(record.transfer).second / kScalarLine;
            now.scalar_lines.resize(kScalarLines, kUnset);
            misses = std::exchange(now.scalar_lines[uint64_t(line) % (kScalarLines - 1)], line) != line;
        } else {
            now.read_ub = true;
        }
        std::vector<Step>& steps = now.script.steps;
        if (steps.empty() || steps.back().kind != Step::kWork || steps.back().pipe != kScalarPipe ||
            steps.back().scalar.accesses == UINT16_MAX)
            add(record.core, {Step::kWork, kScalarPipe, record.call});
        ++steps.back().scalar.accesses;
        steps.back().scalar.misses += misses;
        ++ledger_.line(kScalarPipe, record.call).instructions;
        book(record.core, record.call, chip_.scalar_access_cycles + misses * chip_.latency_cycles);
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
        add(record.core, {overlaps ? Step::kOverlapping : Step::kWork, kVectorPipe, record.call,
                          work.form == VectorWork::kComposite, float(cost.cycles + ends)});
        if (can_fuse) now.loop_repeats = work.repeats, now.loop_target = work.target.first;
    }

    // The sectors that the threads touch in GM pass as a copy's do, while they compute. V goes on when both are done.
    void threads(const Record& record) {
        constexpr int64_t kLanes = 32, kAccess = 4, kAtomic = 128;  // the last two, in operations, are guesses
        const ThreadWork& work = record.threads;
        const int64_t operations =
            work.operations + kAccess * (work.threads + work.accesses + work.waits) + kAtomic * work.atomics;
        ran_threads_ = true;
        ++ledger_.line(kVectorPipe, record.call).instructions;
        add(record.core,
            {Step::kThreads, kVectorPipe, record.call, uint32_t(work.sectors), float(operations / kLanes)});
        for (const Traffic& traffic : record.traffic) copy(record, traffic.transfer, traffic.write);
        await(record.core, kVectorPipe, record.call, signal(record.core, kVectorPipe, record.call));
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
             uint32_t(transfer.straddles), uint32_t(transfer.expanded), uint32_t(transfer.ragged), allocation, write,
             transfer.bypass});
        add(record.core, {Step::kCopy, record.pipe, record.call, uint32_t(now.script.copies.size() - 1)});
        Ledger::Line& line = ledger_.line(record.pipe, record.call);
        line.bytes += transfer.bytes;
        line.runs += runs;
        line.moved += double(transfer.moved) + double(transfer.straddles * chip_.line_bytes) * chip_.straddle_share;
    }

    const Chip& chip_;
    const Calls& calls_;
    const int64_t cores_;
    std::vector<Open> open_;
    std::map<Script, size_t> distinct_;  // with their numbers
    Issued issued_;
    std::map<int64_t, std::pair<uint16_t, int64_t>> allocations_;  // by their starts: a number, and a place
    int64_t ub_end_ = 0, single_bytes_ = 0;
    Ledger ledger_;
    VectorCost vector_total_;
    bool ran_threads_ = false;
};

}  // namespace bn3dlab::emu
