// Finds races between cores. Each core hands in the bytes of GM that it touched, and only cross-core flags order them.
#pragma once
#include <algorithm>
#include <queue>

#include "memory.h"
#include "record.h"

namespace bn3dlab::emu {

// Evenly spaced runs, so that a band of columns takes one entry however many rows it has.
struct Footprint {
    int64_t from, to;  // the first run
    int32_t block;
    uint16_t call;
    Use use;
    Pipe pipe;
    uint32_t number;        // it is over once its pipe has completed this many instructions
    uint32_t global_clock;  // what was known of the other cores when it began
    bool cached = false;    // it lasts as long as a line of the scalar unit's cache
    int64_t runs = 1, pitch = 0;
    size_t turn = 0;  // in which the emulator ran it
};

// The accesses of SIMT threads, told apart by the addresses of their names. A rewrite stored the value that was there,
// and an indexed write came from a thread that had loaded an index.
inline constexpr char kThreadRead[] = "Thread read", kThreadWrite[] = "Thread write";
inline constexpr char kRewrite[] = "Thread rewrite", kIndexedWrite[] = "Indexed write";

inline bool is_thread_write(Call call) {
    return call.name == kThreadWrite || call.name == kRewrite || call.name == kIndexedWrite;
}

inline bool is_duplicate_index(Call a, Call b) {
    const auto is_indexed = [](Call call) { return call.name == kIndexedWrite || call.name == kRewrite; };
    return is_indexed(a) && is_indexed(b) && a.site.line == b.site.line && a.site.file == b.site.file;
}

// Most scatter operators leave open which of the values stays.
inline void warn_of_duplicate(Report& report, Call call, const std::string& where) {
    report.warn("duplicate-index", call,
                "stores different values to %s from two threads, as when an index repeats. On a card either may stay",
                where.c_str());
}

inline const char* verb(Use use) {
    return use == Use::Read ? "reads" : use == Use::Atomic ? "atomically updates" : "writes";
}

inline std::string place(Allocations& memory, bool global, int64_t at) {
    const Allocation* owner = global ? memory.holding(at) : nullptr;
    return owner ? text("byte %lld of %s", whole(at - owner->begin), owner->name.c_str())
                 : text("byte %lld of UB", whole(at));
}

class Sharing {
public:
    Sharing(Report& report, const Calls& calls, Allocations& memory, int64_t cores)
        : report_(report), calls_(calls), memory_(memory), cores_(cores), global_clocks_(cores) {}

    uint32_t add_global_clock() { return copy(0); }
    Clock known_of(uint32_t global_clock, int64_t block) const { return global_clocks_[global_clock * cores_ + block]; }

    // Adds to a global clock that nothing refers to yet.
    void extend(uint32_t global_clock, int64_t block, const Clock& clock) {
        include(global_clock, clock.global_clock);
        raise(global_clocks_[global_clock * cores_ + block], clock);
    }

    uint32_t join(uint32_t a, uint32_t b) {
        if (a == b || !a || !b) return std::max(a, b);
        if (covers(a, b)) return a;
        if (covers(b, a)) return b;
        const uint32_t both = copy(a);
        include(both, b);
        return both;
    }

    // `alike` says whether the run may share an entry with the one before it.
    void remember(const Footprint& run, bool alike) {
        if (alike && !footprints_.empty()) {
            Footprint& last = footprints_.back();
            const int64_t pitch = last.runs == 1 ? run.from - last.from : last.pitch;
            if (last.block == run.block && last.call == run.call && last.use == run.use &&
                last.global_clock == run.global_clock && last.cached == run.cached && pitch > 0 &&
                run.from == last.from + last.runs * pitch && run.to == last.to + last.runs * pitch) {
                last.pitch = pitch;
                last.number = std::max(last.number, run.number);
                ++last.runs;
                return;
            }
        }
        footprints_.push_back(run);
        footprints_.back().turn = footprints_.size();
    }

    // Sweeps over GM run by run, and forgets them all: call it when all that is to come is ordered after them.
    void sweep() {
        const auto later = [](const Footprint& a, const Footprint& b) {
            return a.from != b.from ? a.from > b.from : a.block > b.block;
        };
        std::priority_queue pending(later, std::move(footprints_));
        footprints_.clear();
        std::vector<Footprint> open[4];  // by use
        while (!pending.empty()) {
            Footprint now = pending.top();
            pending.pop();
            bool covered = false;  // by a run that it races with, which will stand for it
            for (auto& runs : open) {
                if (runs.empty() || !conflict(runs[0].use, now.use)) continue;
                close(runs, now.from);
                for (const Footprint& other : runs) {
                    if (other.block == now.block || precedes(other, now) || precedes(now, other)) continue;
                    if (!is_harmless(now, other) && !is_harmless(other, now)) race(now, other);
                    covered |= other.use == now.use && other.to >= now.to && other.call == now.call;
                }
            }
            auto& own = open[static_cast<int>(now.use)];
            if (own.size() == own.capacity()) close(own, now.from);
            if (!covered) own.push_back(now);
            now.from += now.pitch, now.to += now.pitch;
            if (--now.runs) pending.push(now);
        }
    }

private:
    static void raise(Clock& into, const Clock& other) {
        for (int pipe = 0; pipe < kPipes; ++pipe) into[pipe] = std::max(into[pipe], other[pipe]);
    }

    uint32_t copy(uint32_t global_clock) {
        const uint32_t added = uint32_t(global_clocks_.size() / cores_);
        global_clocks_.resize(global_clocks_.size() + cores_);
        include(added, global_clock);
        return added;
    }

    void include(uint32_t into, uint32_t other) {
        for (int64_t core = 0; core < cores_; ++core)
            raise(global_clocks_[into * cores_ + core], global_clocks_[other * cores_ + core]);
    }

    bool covers(uint32_t a, uint32_t b) const {
        for (int64_t core = 0; core < cores_; ++core) {
            for (int pipe = 0; pipe < kPipes; ++pipe) {
                if (global_clocks_[a * cores_ + core][pipe] < global_clocks_[b * cores_ + core][pipe]) return false;
            }
        }
        return true;
    }

    bool precedes(const Footprint& a, const Footprint& b) const {
        return b.global_clock && global_clocks_[b.global_clock * cores_ + a.block][a.pipe] >= a.number;
    }

    // A write-back leaves readers their values, and undoes only what others write.
    static bool conflict(Use a, Use b) {
        if (a == Use::Write || b == Use::Write) return true;
        return a != b && (a == Use::Atomic || b == Use::Atomic);
    }

    bool is_harmless(const Footprint& store, const Footprint& other) const {
        if (calls_[store.call].name != kRewrite) return false;
        return other.use == Use::Read || (is_thread_write(calls_[other.call]) && other.turn < store.turn);
    }

    static void close(std::vector<Footprint>& runs, int64_t at) {
        size_t kept = 0;
        for (const Footprint& run : runs) {
            if (run.to > at) runs[kept++] = run;
        }
        runs.resize(kept);
    }

    void race(const Footprint& now, const Footprint& other) {
        const bool cache_first = other.cached && (!now.cached || other.use == Use::WriteBack);
        const Footprint &first = cache_first ? other : now, &second = cache_first ? now : other;
        const Call a = calls_[first.call], b = calls_[second.call];
        if (is_duplicate_index(a, b)) {
            if (!report_.has("duplicate-index", a.site, {}))
                warn_of_duplicate(report_, a, place(memory_, true, now.from));
            return;
        }
        if (report_.has("race", b.site, a.site) || !report_.is_new("race", a.site, b.site)) return;
        const char* cause = "Nothing orders the two cores: they need SyncAll or a cross-core flag between them";
        if (first.use == Use::WriteBack) {
            cause = "The scalar unit writes its whole 64-byte cache line back: give each core its own lines";
        } else if (first.cached && first.use == Use::Read) {
            cause = "The value comes from a cache line that was loaded earlier: call DataCacheCleanAndInvalid first";
        } else if (first.cached) {
            cause =
                "The value stays in the scalar unit's cache: call DataCacheCleanAndInvalid, and then order the cores";
        }
        report_.add(
            "race", a.site,
            text("%s on core %d %s %s, which %s on core %d %s. %s.", describe(a).c_str(), first.block, verb(first.use),
                 place(memory_, true, now.from).c_str(), describe(b).c_str(), second.block, verb(second.use), cause));
    }

    Report& report_;
    const Calls& calls_;
    Allocations& memory_;
    const int64_t cores_;
    std::vector<Clock> global_clocks_;  // each is one Clock for each core; number 0 knows nothing
    std::vector<Footprint> footprints_;
};

}  // namespace bn3dlab::emu
