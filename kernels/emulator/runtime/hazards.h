// Finds races from the happens-before order: vector clocks within a core, and no order at all between cores.
#pragma once
#include <algorithm>
#include <array>
#include <queue>

#include "memory.h"

namespace bn3dlab::emu {

// For each pipe, how many of its instructions are known to be complete.
using Clock = std::array<uint32_t, kPipes>;

enum class Use : uint8_t { Read, Write, Atomic };

struct Instruction {
    Pipe pipe;
    uint16_t call;
    bool on_tensors;      // the compiler's auto-sync follows tensor objects, and not raw pointers
    uint32_t number = 0;  // on its pipe, from 1
};

class Hazards {
public:
    Hazards(Report& report, const Calls& calls, Allocations& memory, bool auto_sync, bool vector_in_order)
        : report_(report),
          calls_(calls),
          memory_(memory),
          auto_sync_(auto_sync),
          vector_in_order_(vector_in_order || auto_sync) {}

    void start_block(int64_t block) {
        block_ = block;
        known_ = {};
        issued_ = {};
    }

    Instruction issue(Pipe pipe, uint16_t call, bool on_tensors) {
        join(known_[pipe], known_[kScalarPipe]);  // what S has waited for precedes all that it issues
        return {pipe, call, on_tensors, ++issued_[pipe]};
    }

    Clock signal(Pipe pipe) const {
        Clock clock = known_[pipe];
        join(clock, known_[kScalarPipe]);
        clock[pipe] = issued_[pipe];
        return clock;
    }

    // Returns the wait's number on its pipe.
    uint32_t await(Pipe pipe, const Clock& clock) {
        join(known_[pipe], clock);
        return ++issued_[pipe];
    }

    uint32_t issued(Pipe pipe) const { return issued_[pipe]; }

    // Returns a bit for each pipe that auto-sync makes this instruction wait for.
    unsigned access(const Instruction& now, bool global, int64_t from, int64_t to, Use use) {
        if (from >= to) return 0;
        Shadow& shadow = global ? gm_ : ub_;
        const auto last = split(shadow, to), first = split(shadow, from);
        unsigned synced = 0;
        for (auto at = first; at != last; ++at) {
            for (int slot = use == Use::Read ? kWrite : 0; slot < (use == Use::Atomic ? kAtomic : kSlots); ++slot) {
                const Instruction& then = at->second[slot];
                if (ordered(then, now)) continue;
                if (auto_sync_ && then.on_tensors && now.on_tensors &&
                    (then.pipe == kScalarPipe || now.pipe == kScalarPipe)) {
                    await(now.pipe, signal(then.pipe));
                    synced |= 1u << then.pipe;
                } else {
                    race(now, use, then, use_of(slot), global, at->first);
                }
            }
            at->second[use == Use::Read ? int{now.pipe} : use == Use::Write ? kWrite : kAtomic] = now;
        }
        if (use == Use::Write) {  // whatever follows this write follows all that it was checked against
            shadow.erase(std::next(first), last);
            first->second = {};
            first->second[kWrite] = now;
        }
        return synced;
    }

    void finish_block() {
        for (int slot = 0; slot < kSlots; ++slot) {
            for (auto at = gm_.begin(); at != gm_.end();) {
                const auto first = at++;
                const Instruction& seen = first->second[slot];
                if (!seen.number) continue;
                while (at->second[slot].number && at->second[slot].call == seen.call)
                    ++at;  // the last key ends every range
                remember({first->first, at->first, int32_t(block_), seen.call, use_of(slot)});
            }
        }
        ub_.clear();
        gm_.clear();
    }

    // Sweeps over GM run by run, keeping for each use the two furthest-reaching runs of different blocks.
    void finish_launch() {
        const auto later = [](const Footprint& a, const Footprint& b) {
            return std::tie(a.from, a.block) > std::tie(b.from, b.block);
        };
        std::priority_queue pending(later, std::move(footprints_));
        Footprint open[3][2] = {};
        while (!pending.empty()) {
            Footprint now = pending.top();
            pending.pop();
            for (const auto& pair : open) {
                const Footprint& other = pair[pair[0].block == now.block];
                if (other.to > now.from && (other.use != now.use || now.use == Use::Write)) race(now, other);
            }
            auto& [best, second] = open[static_cast<int>(now.use)];
            if (now.to > best.to) {
                if (best.block != now.block) second = best;
                best = now;
            } else if (best.block != now.block && now.to > second.to) {
                second = now;
            }
            now.from += now.pitch, now.to += now.pitch;
            if (--now.runs) pending.push(now);
        }
    }

private:
    // The last read by each pipe, the last write and the last atomic write. A key starts a range that ends at the next.
    static constexpr int kWrite = kPipes, kAtomic = kWrite + 1, kSlots = kAtomic + 1;
    using Shadow = std::map<int64_t, std::array<Instruction, kSlots>>;

    // Evenly spaced runs, so that a band of columns takes one entry however many rows it has.
    struct Footprint {
        int64_t from, to;  // the first run
        int32_t block;
        uint16_t call;
        Use use;
        int64_t runs = 1, pitch = 0;
    };

    void remember(const Footprint& run) {
        if (!footprints_.empty()) {
            Footprint& last = footprints_.back();
            const int64_t pitch = last.runs == 1 ? run.from - last.from : last.pitch;
            if (last.block == run.block && last.call == run.call && last.use == run.use && pitch > 0 &&
                run.from == last.from + last.runs * pitch && run.to == last.to + last.runs * pitch) {
                last.pitch = pitch;
                ++last.runs;
                return;
            }
        }
        footprints_.push_back(run);
    }

    static Use use_of(int slot) { return slot < kWrite ? Use::Read : slot == kWrite ? Use::Write : Use::Atomic; }
    static const char* verb(Use use) {
        return use == Use::Read ? "reads" : use == Use::Write ? "writes" : "atomically updates";
    }

    static void join(Clock& into, const Clock& other) {
        for (int pipe = 0; pipe < kPipes; ++pipe) into[pipe] = std::max(into[pipe], other[pipe]);
    }

    static Shadow::iterator split(Shadow& shadow, int64_t at) {
        const auto next = shadow.lower_bound(at);
        if (next != shadow.end() && next->first == at) return next;
        return shadow.emplace_hint(next, at, next == shadow.begin() ? Shadow::mapped_type{} : std::prev(next)->second);
    }

    // S runs in order, and so does V where the hardware or auto-sync sees to it. Copies on one pipe do not.
    bool ordered(const Instruction& then, const Instruction& now) const {
        if (then.number <= known_[now.pipe][then.pipe]) return true;
        return then.pipe == now.pipe &&
               (now.pipe == kScalarPipe || (now.pipe == kVectorPipe && vector_in_order_) || then.number == now.number);
    }

    std::string place(bool global, int64_t at) const {
        const Allocation* owner = global ? memory_.holding(at) : nullptr;
        return owner ? text("byte %lld of %s", whole(at - owner->begin), owner->name.c_str())
                     : text("byte %lld of UB", whole(at));
    }

    __attribute__((noinline)) void race(const Instruction& now, Use use, const Instruction& then, Use earlier,
                                        bool global, int64_t at) {
        const Call a = calls_[now.call], b = calls_[then.call];
        if (!report_.is_new("race", a.site, b.site)) return;
        const char *from = kPipeNames[then.pipe], *to = kPipeNames[now.pipe];
        const std::string cure =
            then.pipe == now.pipe ? text("PipeBarrier<PIPE_%s>", to) : text("a queue or a %s_%s flag", from, to);
        report_.add("race", a.site,
                    text("%s (%s) %s %s, which %s (%s) %s, with nothing ordering them. They need %s between them.",
                         describe(a).c_str(), to, verb(use), place(global, at).c_str(), describe(b).c_str(), from,
                         verb(earlier), cure.c_str()));
    }

    __attribute__((noinline)) void race(const Footprint& now, const Footprint& other) {
        const Call a = calls_[now.call], b = calls_[other.call];
        if (!report_.is_new("race", a.site, b.site)) return;
        report_.add("race", a.site,
                    text("%s on core %d %s %s, which %s on core %d %s. Nothing orders two cores of one launch.",
                         describe(a).c_str(), now.block, verb(now.use), place(true, now.from).c_str(),
                         describe(b).c_str(), other.block, verb(other.use)));
    }

    Report& report_;
    const Calls& calls_;
    Allocations& memory_;
    bool auto_sync_, vector_in_order_;
    int64_t block_ = 0;
    std::array<Clock, kPipes> known_{};
    Clock issued_{};
    Shadow ub_, gm_;
    std::vector<Footprint> footprints_;
};

}  // namespace bn3dlab::emu
