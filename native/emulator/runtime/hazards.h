// Finds races within one core, from the happens-before order of its pipes, and hands what it did to GM on to Sharing.
#pragma once
#include <array>

#include "scalar_cache.h"

namespace bn3dlab::emu {

class Hazards {
public:
    Hazards(Report& report, const Calls& calls, Allocations& memory, Sharing& sharing, bool auto_sync,
            bool vector_in_order)
        : report_(report),
          calls_(calls),
          memory_(memory),
          sharing_(sharing),
          cache_(report, calls, memory, sharing),
          auto_sync_(auto_sync),
          vector_in_order_(vector_in_order || auto_sync) {}

    void start_block(int64_t block) {
        block_ = int32_t(block);
        known_ = {};
        issued_ = published_ = {};
        scalar_loads_done_ = 0;
    }

    // Returns the pipes that auto-sync makes the instruction wait for, in turn.
    const std::vector<Pipe>& read(const Record& record) {
        const Pipe pipe = record.pipe;
        join(known_[pipe], known_[kScalarPipe]);  // what S has waited for precedes all that it issues
        Instruction now{pipe, record.on_tensors, record.call, ++issued_[pipe], known_[pipe].global_clock};
        synced_.clear();
        for (const Touch& touch : record.touches) {
            now.call = touch.call;
            access(now, touch, record.touches.size() > kFewTouches);
            if (!touch.global) continue;
            if (pipe == kScalarPipe && touch.use != Use::Atomic) {  // a scalar atomic passes the cache by
                cache_.scalar_access(block_, touch, now.number, now.global_clock);
            } else if (!cache_.empty()) {
                cache_.copy(touch);
            }
        }
        return synced_;
    }

    Clock signal(Pipe pipe) {
        Clock clock = known_[pipe];
        join(clock, known_[kScalarPipe]);
        clock[pipe] = issued_[pipe];
        if (pipe == kScalarPipe) scalar_loads_done_ = issued_[pipe];
        return clock;
    }

    void await(Pipe pipe, const Clock& clock) {
        join(known_[pipe], clock);
        ++issued_[pipe];
    }

    uint32_t issued(Pipe pipe) const { return issued_[pipe]; }
    bool caches_lines() const { return !cache_.empty(); }
    void flush_line(int64_t address) { cache_.flush(block_, address, ++issued_[kScalarPipe]); }
    void flush_cache() { cache_.flush_all(block_, ++issued_[kScalarPipe]); }

    // Hands on what the core has done to GM since it last did so. Other cores are about to learn of `released`.
    void publish(const Clock& released) {
        const auto is_released = [&](const Instruction& seen) { return seen.number <= released[seen.pipe]; };
        for (int slot = 0; slot < kSlots; ++slot) {
            if (!(gm_slots_ >> slot & 1)) continue;
            Instruction previous{};
            for (auto at = gm_.begin(); at != gm_.end();) {
                const auto first = at++;
                Instruction seen = first->second[slot];
                const auto is_alike = [&](const Instruction& other) {
                    return other.number > published_[other.pipe] && other.call == seen.call &&
                           other.global_clock == seen.global_clock && is_released(other) == is_released(seen);
                };
                if (seen.number <= published_[seen.pipe]) continue;
                for (; is_alike(at->second[slot]); ++at)  // the last key ends every range
                    seen.number = std::max(seen.number, at->second[slot].number);
                sharing_.remember({first->first, at->first, block_, seen.call, use_of(slot), seen.pipe, seen.number,
                                   seen.global_clock},
                                  is_alike(previous));
                previous = seen;
            }
        }
        published_ = issued_;
    }

    // After a barrier on all pipes, nothing to come on this core can race with the past.
    void forget() {
        ub_.clear();
        gm_.clear();
        ended_[0] = ub_.end(), ended_[1] = gm_.end();
    }

    void finish_block() {
        cache_.flush_all(block_, UINT32_MAX);
        publish({});
        forget();
    }

private:
    struct Instruction {
        Pipe pipe;
        bool on_tensors;
        uint16_t call;
        uint32_t number;  // on its pipe, from 1
        uint32_t global_clock;
    };

    // The last read by each pipe, the last write and the last atomic write. A key starts a range that ends at the next.
    static constexpr int kWrite = kPipes, kAtomic = kWrite + 1, kSlots = kAtomic + 1;
    static constexpr size_t kFewTouches = 4;
    using Shadow = std::map<int64_t, std::array<Instruction, kSlots>>;

    void access(const Instruction& now, const Touch& touch, bool strided) {
        const Use use = touch.use;
        const int own_slot = use == Use::Read ? int{now.pipe} : use == Use::Write ? kWrite : kAtomic;
        Shadow& shadow = touch.global ? gm_ : ub_;
        const auto first =
            split(shadow, touch.from, find(shadow, touch.from, strided ? ended_[touch.global] : shadow.end()));
        auto last = first, second = first;
        if (touch.global) gm_slots_ |= 1 << own_slot;
        while (last->first < touch.to) {
            const auto at = last++;
            if (last == shadow.end() || last->first > touch.to) last = split(shadow, touch.to, last);
            if (at == first) second = last;
            for (int slot = use == Use::Read ? kWrite : 0; slot < (use == Use::Atomic ? kAtomic : kSlots); ++slot) {
                const Instruction& then = at->second[slot];
                if (ordered(then, now) || (slot == kScalarPipe && then.number <= scalar_loads_done_)) continue;
                const bool by_pointer = !then.on_tensors || (!now.on_tensors && now.pipe == kVectorPipe);
                if (auto_sync_ && slot == kScalarPipe && by_pointer) {
                    overwrites_scalar(now, then);
                } else if (auto_sync_ && then.on_tensors && now.on_tensors &&
                           (then.pipe == kScalarPipe || now.pipe == kScalarPipe)) {
                    await(now.pipe, signal(then.pipe));
                    synced_.push_back(then.pipe);
                } else {
                    race(now, use, then, use_of(slot), touch.global, at->first);
                }
            }
            at->second[own_slot] = now;
        }
        ended_[touch.global] = last;
        if (use == Use::Write) {  // whatever follows this write follows all that it was checked against
            while (second != last) spare_.push_back(shadow.extract(second++));
            first->second = {};
            first->second[kWrite] = now;
        }
    }

    static Use use_of(int slot) { return slot < kWrite ? Use::Read : slot == kWrite ? Use::Write : Use::Atomic; }

    void join(Clock& into, const Clock& other) {
        for (int pipe = 0; pipe < kPipes; ++pipe) into[pipe] = std::max(into[pipe], other[pipe]);
        if (into.global_clock != other.global_clock)
            into.global_clock = sharing_.join(into.global_clock, other.global_clock);
    }

    // As lower_bound(). The runs of a strided access each start soon after the one before has ended.
    static Shadow::iterator find(Shadow& shadow, int64_t at, Shadow::iterator ended) {
        if (ended == shadow.end() || ended->first > at) return shadow.lower_bound(at);
        for (int step = 0; step < 3; ++step, ++ended) {
            if (ended == shadow.end() || ended->first >= at) return ended;
        }
        return shadow.lower_bound(at);
    }

    // Returns the range that starts here. `next` is the first that does not start before.
    Shadow::iterator split(Shadow& shadow, int64_t at, Shadow::iterator next) {
        if (next != shadow.end() && next->first == at) return next;
        static constexpr Shadow::mapped_type kUntouched{};
        const auto& before = next == shadow.begin() ? kUntouched : std::prev(next)->second;
        if (spare_.empty()) return shadow.emplace_hint(next, at, before);
        Shadow::node_type node = std::move(spare_.back());
        spare_.pop_back();
        node.key() = at, node.mapped() = before;
        return shadow.insert(next, std::move(node));
    }

    // S runs in order, and so does V where the hardware or auto-sync sees to it. Copies on one pipe do not.
    bool ordered(const Instruction& then, const Instruction& now) const {
        if (then.number <= known_[now.pipe][then.pipe]) return true;
        return then.pipe == now.pipe &&
               (now.pipe == kScalarPipe || (now.pipe == kVectorPipe && vector_in_order_) || then.number == now.number);
    }

    // The vendor asks for no flag after a GetValue under auto-sync, yet says that auto-sync does not follow pointers.
    __attribute__((noinline)) void overwrites_scalar(const Instruction& now, const Instruction& then) {
        if (report_.has("scalar-order", calls_[now.call].site, {})) return;
        report_.warn(
            "scalar-order", calls_[now.call],
            "stores where %s read. Unless the kernel has used that value by then, put an S_%s flag between them",
            describe(calls_[then.call]).c_str(), kPipeNames[now.pipe]);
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
                         describe(a).c_str(), to, verb(use), place(memory_, global, at).c_str(), describe(b).c_str(),
                         from, verb(earlier), cure.c_str()));
    }

    Report& report_;
    const Calls& calls_;
    Allocations& memory_;
    Sharing& sharing_;
    ScalarCache cache_;
    bool auto_sync_, vector_in_order_;
    uint32_t scalar_loads_done_ = 0;  // S sets a flag only once its loads are back, and issues nothing more until then
    int32_t block_ = 0;
    std::array<Clock, kPipes> known_{};
    Clock issued_{}, published_{};
    Shadow ub_, gm_;
    std::vector<Shadow::node_type> spare_;                // map nodes that a write has freed, kept for reuse
    Shadow::iterator ended_[2] = {ub_.end(), gm_.end()};  // where the last access to UB, and to GM, ended
    unsigned gm_slots_ = 0;                               // a bit for each kind of access that GM has had
    std::vector<Pipe> synced_;
};

}  // namespace bn3dlab::emu
