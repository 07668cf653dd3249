// L2 and HBM, which serve the copies of all cores in order of time. docs/profiling.md describes the model.
#pragma once
#include <algorithm>
#include <deque>
#include <vector>

#include "chip.h"

namespace bn3dlab::emu {

struct Copy {
    int64_t offset, pitch;  // the first is from the block's first access to the allocation
    uint32_t run_bytes, runs, moved, straddles;
    uint32_t expanded;  // the elements that NDDMA writes to UB
    uint32_t ragged, allocation;
    uint16_t write, bypass;  // wide, so that there is no padding
};

class MemoryModel {
public:
    // The allocations lie end to end in `space` bytes.
    MemoryModel(const Chip& chip, int64_t space)
        : chip_(chip),
          capacity_(int64_t(chip.l2_bytes * chip.l2_share) / chip.sector_bytes),
          pages_(std::min(space / chip.sector_bytes / 64 + 1, kMostPages)) {}

    // When the copy has had its turn, which is at once if the memory is idle.
    double serve(const Copy& copy, int64_t address, int64_t core, double start) {
        double cached = 0, missed = copy.bypass ? bypassed(copy) : through_l2(copy, address, cached);
        if (!copy.write && follows_another_core(address, core, start))
            missed *= chip_.same_address_factor, cached *= chip_.same_address_factor;
        // A run that writes a part of a block has the rest read first.
        if (copy.write) missed += copy.ragged * chip_.ragged_bytes;
        hbm_cost_bytes += missed;
        const double hbm_cycles = missed * chip_.clock_mhz / chip_.gm_bytes_per_us;
        load_ = load_ / (1 + std::max(start - now_, 0.0) / kMemory) + hbm_cycles / kMemory;
        now_ = std::max(now_, start);
        // Reads return in order, so a hit takes its turn among the misses. A write that stays in L2 delays them less.
        const double l2_cycles = cached * chip_.clock_mhz / chip_.l2_bytes_per_us;
        const double cycles = hbm_cycles + (copy.write ? chip_.write_share : 1) * l2_cycles;
        const double end = cycles > 0 ? reads_idle_ = std::max(reads_idle_, start) + cycles : start;
        if (!copy.write) return end;
        hbm_cost_bytes += chip_.write_share * cached * chip_.gm_bytes_per_us / chip_.l2_bytes_per_us;
        writes_idle_ = std::max(writes_idle_, start) + l2_cycles;
        return std::max(end, writes_idle_);
    }

    // Requests also queue in the network, the more the busier HBM has lately been.
    double latency(const Copy& copy) const {
        return copy.write ? chip_.store_latency_cycles
                          : chip_.latency_cycles * (1 + chip_.crowding * std::min(load_, 1.0));
    }

    int64_t hbm_bytes = 0, l2_bytes = 0;
    double hbm_cost_bytes = 0;

private:
    // 64 sectors. They stay in L2 until as many others have come in as it holds.
    struct Page {
        uint64_t present = 0, dirty = 0;
        uint32_t number = 0, used_at = 0;
    };
    struct WriteBack {
        int64_t since, bytes;
        double cost;
    };
    struct Reader {
        int64_t address = -1, core = 0;
        double start = 0;
    };

    static constexpr int64_t kMostPages = 1 << 16;
    static constexpr double kMemory = 2000;      // cycles over which the load is averaged
    static constexpr double kShortStore = 8192;  // no shorter one has a published time; L2 merges those

    // In bytes of HBM's time, as are the next two.
    double overhead(const Copy& copy) const {
        const double turning = copy.write ? chip_.write_overhead_bytes * std::min(copy.moved / kShortStore, 1.0) : 0;
        return turning + copy.runs * chip_.run_overhead_bytes +
               copy.straddles * double(chip_.line_bytes) * chip_.straddle_share;
    }

    double bypassed(const Copy& copy) {
        hbm_bytes += copy.moved;
        return copy.moved + overhead(copy) + copy.runs * chip_.bypass_overhead_bytes;
    }

    double through_l2(const Copy& copy, int64_t address, double& cached) {
        int64_t touched = 0, fresh = 0;
        for (uint32_t run = 0; run < copy.runs; ++run) {
            const int64_t from = std::max<int64_t>(address + run * copy.pitch, 0);
            const int64_t first = from / chip_.sector_bytes, last = (from + copy.run_bytes - 1) / chip_.sector_bytes;
            touched += last - first + 1;
            for (int64_t page = first / 64; page <= last / 64; ++page) {
                const int64_t low = std::max<int64_t>(first - page * 64, 0),
                              high = std::min<int64_t>(last - page * 64, 63);
                fresh += touch(page, ~0ull << low & ~0ull >> (63 - high), copy.write);
            }
        }
        const int64_t bytes = fresh * chip_.sector_bytes;
        double missed = double(bytes) + overhead(copy) * double(fresh) / double(touched);
        const int64_t kept = (copy.write ? touched : touched - fresh) * chip_.sector_bytes;
        cached = double(kept);
        l2_bytes += kept;
        if (copy.write) {
            if (dirty_.empty() || dirty_.back().since + 64 < entered_) dirty_.push_back({entered_, 0, 0});
            dirty_.back().bytes += bytes;
            dirty_.back().cost += missed;
            missed = 0;
        } else {
            hbm_bytes += bytes;
        }
        // The copy that pushes written data out of L2 waits for it to leave.
        for (; !dirty_.empty() && dirty_.front().since + capacity_ < entered_; dirty_.pop_front()) {
            missed += dirty_.front().cost;
            hbm_bytes += dirty_.front().bytes;
            l2_bytes -= dirty_.front().bytes;
        }
        return missed;
    }

    // Returns how many of the sectors a read misses, or a write makes dirty.
    int touch(int64_t number, uint64_t sectors, bool write) {
        Page& page = pages_[size_t(number + number / kMostPages * 40503) % pages_.size()];
        if (page.number != uint32_t(number) || uint32_t(entered_) - page.used_at > capacity_)
            page = {0, 0, uint32_t(number)};
        const int absent = __builtin_popcountll(sectors & ~page.present),
                  clean = __builtin_popcountll(sectors & ~page.dirty);
        page.present |= sectors;
        if (write) page.dirty |= sectors;
        page.used_at = uint32_t(entered_ += absent);
        return write ? clean : absent;
    }

    bool follows_another_core(int64_t address, int64_t core, double start) {
        Reader& last = readers_[uint64_t(address) * 0x9e3779b97f4a7c15 >> 56];
        const bool follows = last.address == address && last.core != core && start - last.start < chip_.latency_cycles;
        last = {address, core, start};
        return follows;
    }

    const Chip& chip_;
    const int64_t capacity_;  // in sectors, as is the next
    int64_t entered_ = 0;
    std::vector<Page> pages_;
    std::deque<WriteBack> dirty_;
    Reader readers_[256];
    double reads_idle_ = 0, writes_idle_ = 0, load_ = 0, now_ = 0;
};

}  // namespace bn3dlab::emu
