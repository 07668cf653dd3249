// The scalar unit's cache. GetValue and SetValue reach GM through it, in lines of 64 bytes, and copies pass it by.
// The chip may drop or write back a line at any time, so a kernel may count on neither.
#pragma once
#include "sharing.h"

namespace bn3dlab::emu {

class ScalarCache {
public:
    ScalarCache(Report& report, const Calls& calls, Allocations& memory, Sharing& sharing)
        : report_(report), calls_(calls), memory_(memory), sharing_(sharing) {}

    bool empty() const { return lines_.empty(); }

    // `number` and `global_clock` are those of the instruction.
    void scalar_access(int32_t block, const Touch& touch, uint32_t number, uint32_t global_clock) {
        if (lines_.size() > kMostLines) flush_all(block, number);
        for (int64_t begin = line_of(touch.from); begin < touch.to; begin += kLine) {
            Line& line = lines_.try_emplace(begin, Line{global_clock}).first->second;
            const uint64_t bytes = bytes_of(begin, touch);
            if (touch.use == Use::Read) {
                if (line.stale & bytes) race(touch, line.copy, "may read an old value from the cache, and not that of");
                if (line.global_clock != global_clock) {
                    sharing_.remember({touch.from, touch.to, block, touch.call, Use::Read, kScalarPipe, number,
                                       line.global_clock, true},
                                      false);
                }
                continue;
            }
            if (line.stale & ~bytes) race(touch, line.copy, "writes back a whole cached line, and so may undo");
            line.dirty |= bytes;
            line.stale &= ~bytes;
            line.store = touch.call;
        }
    }

    void copy(const Touch& touch) {
        for (auto at = lines_.upper_bound(touch.from - kLine); at != lines_.end() && at->first < touch.to; ++at) {
            Line& line = at->second;
            const uint64_t bytes = bytes_of(at->first, touch);
            if (touch.use == Use::Read) {
                if (line.dirty & bytes) race(touch, line.store, "reads GM while the cache may still hold the value of");
            } else if (line_of(std::max(touch.from, at->first)) == at->first) {
                if (line.dirty) race(touch, line.store, "may be undone when the cache writes back the whole line of");
                line.stale |= line.dirty ? 0 : bytes;
                line.copy = touch.call;
            }
        }
    }

    // `number` is that of the instruction on S after which the line is in GM.
    void flush(int32_t block, int64_t address, uint32_t number) {
        const auto found = lines_.find(line_of(address));
        if (found == lines_.end()) return;
        write_back(block, found->first, found->second, number);
        lines_.erase(found);
    }

    void flush_all(int32_t block, uint32_t number) {
        for (const auto& [begin, line] : lines_) write_back(block, begin, line, number);
        lines_.clear();
    }

private:
    static constexpr int64_t kLine = 64;
    static constexpr size_t kMostLines = 4096;  // several times what the cache holds

    struct Line {
        uint32_t global_clock;          // when it was loaded
        uint64_t dirty = 0, stale = 0;  // a bit for each byte
        uint16_t store = 0, copy = 0;   // the calls that made them so
    };

    // An allocation starts on a line of the chip, wherever the host has put it.
    int64_t line_of(int64_t address) const {
        const Allocation* owner = memory_.holding(address);
        return address - (address - (owner ? owner->begin : 0)) % kLine;
    }

    static uint64_t bytes_of(int64_t begin, const Touch& touch) {
        return (leading(touch.to - begin) & ~leading(touch.from - begin)).words[0];
    }

    void write_back(int32_t block, int64_t begin, const Line& line, uint32_t number) {
        if (!line.dirty) return;
        const Allocation* owner = memory_.holding(begin);
        const int64_t size = std::min(kLine, owner ? owner->end - begin : kLine);
        for (int64_t from = 0, to = 0; from < size; from = to) {
            const bool dirty = line.dirty >> from & 1;
            while (to < size && bool(line.dirty >> to & 1) == dirty) ++to;
            sharing_.remember({begin + from, begin + to, block, line.store, dirty ? Use::Write : Use::WriteBack,
                               kScalarPipe, number, line.global_clock, true},
                              false);
        }
    }

    void race(const Touch& touch, uint16_t other, const char* problem) {
        const Call a = calls_[touch.call], b = calls_[other];
        if (!report_.is_new("race", a.site, b.site)) return;
        report_.add("race", a.site,
                    text("%s, at %s, %s %s. They need DataCacheCleanAndInvalid between them.", describe(a).c_str(),
                         place(memory_, true, touch.from).c_str(), problem, describe(b).c_str()));
    }

    Report& report_;
    const Calls& calls_;
    Allocations& memory_;
    Sharing& sharing_;
    std::map<int64_t, Line> lines_;
};

}  // namespace bn3dlab::emu
