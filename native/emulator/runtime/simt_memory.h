// Follows what the threads of one SIMT function do to GM and UB, element by element. It finds the races between them,
// and ends with one record for the whole function, from which races with other pipes and cores are found.
#pragma once
#include <deque>

#include "../include/emulator/simt_abi.h"
#include "core.h"
#include "sharing.h"

namespace bn3dlab::emu {

// The last thread that used an element in one way. No access has call 0, which is the launch.
struct Mark {
    uint16_t thread : 15, quiet : 1;  // a quiet store left the value as it was at the last barrier
    uint16_t call;
    uint32_t time;
};

// It has a mark for each of its smallest elements, and only for the uses that it has seen.
struct Page {
    static constexpr int kShift = 9, kBytes = 1 << kShift;
    int shift;
    std::vector<Mark> marks[3];  // by Use
};

// An allocation, or UB.
struct Region {
    int64_t begin, end;
    Allocation* owner;
    std::vector<Page*> pages;
    std::vector<int64_t> used{};  // the numbers of the pages
    bool all_written = false;
};

// One load, store or atomic in the kernel's code.
struct Access {
    const void* code = nullptr;
    Call call{};
    uint16_t number = 0, of_rewrite = 0, of_indexed = 0;  // in Calls
    bool only_integers = true;                            // as far as the values that it has loaded tell
    int64_t from = 0, to = 0;                             // the bytes around the last one, which need no new look
    Region* region = nullptr;                             // none for variables and arguments
    // A thread's first pass tells whether it needs another sector of GM than the thread before, in all its passes.
    int last_thread = -1;
    int64_t first_sector = -1;
    bool needs_sector = false;
};

class ThreadMemory {
public:
    void start(Core& c, int threads) {
        c_ = &c;
        time_ = barrier_time_ = 0;
        warp_times_.assign(threads / simt::warpSize + 1, 0);
        has_index_.assign(threads, false);
        accesses = atomics = sectors = 0;
        for (auto& [code, access] : by_code_) access.from = access.to = 0, access.last_thread = -1;
    }

    void switch_to(int thread) {
        settle();
        thread_ = uint16_t(thread);
    }
    void order_all() { barrier_time_ = ++time_; }
    void order_warp(int warp) { warp_times_[warp] = ++time_; }

    Access& access_at(const void* code) {
        Access*& recent = recent_[address_of(code) % std::size(recent_)];
        if (!recent || recent->code != code) recent = &by_code_[code], recent->code = code;
        return *recent;
    }

    Region& region_of(Allocation* owner) {
        const int64_t begin = owner ? owner->begin : address_of(c_->ub.bytes);
        const int64_t end = owner ? owner->end : begin + c_->physical_bytes();
        Region& region = regions_.try_emplace(begin, Region{begin, end, owner, {}}).first->second;
        region.pages.resize((end - begin) / Page::kBytes + 1);
        if (owner && region.used.empty()) {
            region.all_written = true;
            owner->each_unwritten(begin, end, [&](int64_t, int64_t) { region.all_written = false; });
        }
        return region;
    }

    // It is called before the access takes place.
    void note(Access& access, int64_t at, int64_t bytes, Use use) {
        ++accesses;
        if (std::exchange(access.last_thread, thread_) != thread_) {
            const int64_t sector = (at - access.region->begin) / c_->chip.sector_bytes;
            const bool is_other = std::exchange(access.first_sector, sector) != sector || thread_ % simt::warpSize == 0;
            access.needs_sector = is_other && access.region->owner;
        }
        sectors += access.needs_sector;
        if (use == Use::Read) return read(access, at, bytes);
        if (use == Use::Atomic && doubted_.at == at) doubted_.at = 0;
        settle();
        if (use == Use::Atomic) return update(access, at, bytes);
        store_.access = &access, store_.region = access.region, store_.at = at, store_.bytes = bytes;
        memcpy(store_.old, pointer(at), std::min<size_t>(bytes, sizeof store_.old));
    }

    // Adds the function's touches to the core's record, and forgets them.
    void finish() {
        settle();
        for (auto& [begin, region] : regions_) {
            std::sort(region.used.begin(), region.used.end());
            for (const Use use : {Use::Read, Use::Atomic, Use::Write}) hand_on(region, use);
            for (const int64_t number : region.used) spare_.push_back(std::exchange(region.pages[number], nullptr));
            region.used.clear();
        }
    }

    int64_t accesses = 0, atomics = 0, sectors = 0;

private:
    static const void* pointer(int64_t at) { return reinterpret_cast<const void*>(at); }

    bool is_ordered(const Mark& mark) const {
        const int warp = thread_ / simt::warpSize;
        return !mark.call || mark.thread == thread_ || mark.time < barrier_time_ ||
               (mark.thread / simt::warpSize == warp && mark.time < warp_times_[warp]);
    }

    Mark mark_of(uint16_t call, bool quiet = false) const { return {thread_, quiet, call, time_}; }

    __attribute__((noinline)) Page* add_page(Region& region, int64_t number, int shift) {
        if (spare_.empty()) spare_.push_back(&pages_.emplace_back());
        Page* page = region.pages[number] = spare_.back();
        spare_.pop_back();
        region.used.push_back(number);
        page->shift = shift;
        for (auto& marks : page->marks) marks.clear();
        return page;
    }

    __attribute__((noinline)) static void refine(Page& page, int shift) {
        for (auto& marks : page.marks) {
            if (marks.empty()) continue;
            marks.resize(Page::kBytes >> shift);
            for (size_t i = marks.size(); i--;) marks[i] = marks[i >> (page.shift - shift)];
        }
        page.shift = shift;
    }

    // Calls visit(mark of this use, marks of all uses, address) for each element.
    template <class F>
    void each_element(Region& region, int64_t at, int64_t bytes, Use use, F visit) {
        int64_t offset = at - region.begin;
        const int shift = __builtin_ctzll(offset | bytes | 16);
        for (const int64_t end = offset + bytes; offset < end;) {
            Page* page = region.pages[offset >> Page::kShift];
            if (!page) page = add_page(region, offset >> Page::kShift, shift);
            if (page->shift > shift) refine(*page, shift);
            std::vector<Mark>& own = page->marks[int(use)];
            if (own.empty()) own.resize(Page::kBytes >> page->shift);
            const size_t index = (offset & (Page::kBytes - 1)) >> page->shift;
            const auto last = [&](Use other) {
                return page->marks[int(other)].empty() ? Mark{} : page->marks[int(other)][index];
            };
            visit(own[index], last, region.begin + offset);
            offset += 1 << page->shift;
        }
    }

    // Whether nothing before this function has written the byte.
    bool was_unwritten(const Region& region, int64_t at) const {
        if (region.all_written || !c_->values) return false;
        if (!region.owner) return c_->ub.read_mask(at - region.begin, 1).undefined.words[0] == 0xff;
        bool unwritten = false;
        region.owner->each_unwritten(at, at + 1, [&](int64_t, int64_t) { unwritten = true; });
        return unwritten;
    }

    std::string name_of(const Region& region, int64_t at) const {
        return place(c_->session.memory, region.owner, region.owner ? at : at - region.begin);
    }

    __attribute__((noinline)) void uninitialised(const Access& access, int64_t at) {
        if (c_->report.has("uninitialised", access.call.site, {})) return;
        c_->report.find("uninitialised", access.call, "takes %s, which was never written",
                        name_of(*access.region, at).c_str());
    }

    // A hook is not told the type. But an index is small, and as a float it would be subnormal.
    void look_for_index(Access& access, int64_t at, int64_t bytes) {
        int32_t word = 1 << 30;
        if (bytes == 4 || bytes == 8) memcpy(&word, pointer(at), 4);
        access.only_integers = word > -(1 << 23) && word < 1 << 23;
        if (access.only_integers) has_index_[thread_] = true;
    }

    void read(Access& access, int64_t at, int64_t bytes) {
        if (store_.access && at < store_.at + store_.bytes && store_.at < at + bytes) settle();
        if (access.only_integers) look_for_index(access, at, bytes);
        Region& region = *access.region;
        bool defined = false;  // a struct may be so only in part
        each_element(region, at, bytes, Use::Read, [&](Mark& mark, auto last, int64_t element) {
            const Mark write = last(Use::Write), atomic = last(Use::Atomic);
            defined = defined || write.call || atomic.call || !was_unwritten(region, element);
            if (!write.quiet && !is_ordered(write)) race(access.call, Use::Read, write, Use::Write, region, element);
            if (!is_ordered(atomic) && !doubted_.at) doubted_ = {at, &access, &region, atomic};
            const bool is_own = write.call && write.thread == thread_ && write.time == time_;
            if (is_ordered(mark) && !is_own) mark = mark_of(access.number);
        });
        if (!defined) uninitialised(access, at);
    }

    void update(Access& access, int64_t at, int64_t bytes) {
        ++atomics;
        Region& region = *access.region;
        // The thread's own load was the first guess of a loop on compare-and-swap.
        each_element(region, at, bytes, Use::Read, [&](Mark& mark, auto, int64_t) {
            if (mark.thread == thread_ && mark.time == time_) mark = {};
        });
        each_element(region, at, bytes, Use::Atomic, [&](Mark& mark, auto last, int64_t element) {
            if (!mark.call && !last(Use::Write).call && was_unwritten(region, element)) uninitialised(access, element);
            for (const Use other : {Use::Read, Use::Write}) {
                if (!is_ordered(last(other))) race(access.call, Use::Atomic, last(other), other, region, element);
            }
            if (is_ordered(mark)) mark = mark_of(access.number);
        });
    }

    // A store is judged once it has taken place, since one that changes nothing races with no load and no store.
    void settle() {
        if (doubted_.at) {
            race(doubted_.access->call, Use::Read, doubted_.atomic, Use::Atomic, *doubted_.region, doubted_.at);
            doubted_.at = 0;
        }
        if (!store_.access) return;
        const Access& access = *std::exchange(store_.access, nullptr);
        Region& region = *store_.region;
        const bool same = store_.bytes <= kBlock && !memcmp(store_.old, pointer(store_.at), store_.bytes);
        const uint16_t call = has_index_[thread_] ? access.of_indexed : access.number;
        each_element(region, store_.at, store_.bytes, Use::Write, [&](Mark& mark, auto last, int64_t element) {
            const Mark read = last(Use::Read), atomic = last(Use::Atomic);
            if (!is_ordered(atomic)) race(access.call, Use::Write, atomic, Use::Atomic, region, element);
            if (same && (mark.call || !was_unwritten(region, element))) {
                const bool quiet = !mark.call || mark.quiet || mark.time < barrier_time_;
                mark = mark_of(mark.call ? mark.call : access.of_rewrite, quiet);
                return;
            }
            if (!is_ordered(read)) race(access.call, Use::Write, read, Use::Read, region, element);
            if (!is_ordered(mark)) race(c_->calls[call], Use::Write, mark, Use::Write, region, element);
            mark = mark_of(call);
        });
    }

    __attribute__((noinline)) void race(Call call, Use use, const Mark& other, Use earlier, const Region& region,
                                        int64_t at) {
        Report& report = c_->report;
        const Call first = c_->calls[other.call];
        if (!c_->values) return;  // every index is 0
        if (use == earlier && is_duplicate_index(call, first)) {
            if (!report.has("duplicate-index", call.site, {})) warn_of_duplicate(report, call, name_of(region, at));
            return;
        }
        if (report.has("race", first.site, call.site) || !report.is_new("race", call.site, first.site)) return;
        report.add("race", call.site,
                   text("%s in thread %d of core %lld %s %s, which %s in thread %d %s. They need asc_syncthreads "
                        "between them, or atomics.%s",
                        describe(call).c_str(), thread_, whole(c_->block.index), verb(use), name_of(region, at).c_str(),
                        describe(first).c_str(), other.thread, verb(earlier),
                        has_index_[thread_] ? " If an index repeats and the operator forbids that, give it inputs "
                                              "in which none does."
                                            : ""));
    }

    void hand_on(Region& region, Use use) {
        Core& c = *c_;
        const int64_t origin = region.owner ? region.begin : 0, sector = c.chip.sector_bytes;
        std::vector<Touch>& touches = c.record.touches;
        const size_t first = touches.size();
        for (const int64_t number : region.used) {
            const Page& page = *region.pages[number];
            int64_t at = origin + number * Page::kBytes;
            for (const Mark& mark : page.marks[int(use)]) {
                const int64_t from = std::exchange(at, at + (1 << page.shift));
                if (!mark.call) continue;
                if (touches.size() > first && touches.back().to == from && touches.back().call == mark.call) {
                    touches.back().to = at;
                } else {
                    touches.push_back({from, at, mark.call, use, region.owner != nullptr});
                }
            }
        }
        Transfer transfer{region.begin, region.end - region.begin};
        int64_t reached = -1;  // the end of the last sector
        for (size_t i = first; i < touches.size(); ++i) {
            const int64_t from = touches[i].from, to = touches[i].to;
            if (!region.owner) {
                if (use != Use::Read && c.values) c.ub.define(from, to);
                continue;
            }
            if (use != Use::Read && c.values) region.owner->write(from, to);
            (use == Use::Read ? region.owner->launch_reads : region.owner->launch_writes).include(from, to);
            const int64_t low = (from - origin) / sector * sector, high = (to - origin + sector - 1) / sector * sector;
            if (low > reached) {
                if (!transfer.runs++) transfer.first = low;
                transfer.last = low;
            }
            transfer.moved += high - std::max(low, reached);
            transfer.bytes += to - from;
            reached = high;
        }
        if (transfer.runs) c.record.traffic.push_back({transfer, use != Use::Read});
    }

    Core* c_ = nullptr;
    uint16_t thread_ = 0;
    uint32_t time_ = 0, barrier_time_ = 0;  // it advances at each barrier and each warp operation
    std::vector<uint32_t> warp_times_;
    std::vector<char> has_index_;  // whether each thread has loaded one
    struct {
        const Access* access = nullptr;
        Region* region;
        int64_t at, bytes;
        uint8_t old[kBlock];
    } store_;
    // A load of what another thread updates atomically. It is a race unless this thread's own atomic follows.
    struct {
        int64_t at;
        const Access* access;
        const Region* region;
        Mark atomic;
    } doubted_{};
    std::map<const void*, Access> by_code_;
    Access* recent_[1021] = {};
    std::map<int64_t, Region> regions_;
    std::deque<Page> pages_;
    std::vector<Page*> spare_;
};

}  // namespace bn3dlab::emu
