// UB and the allocations in GM, with which of their bytes were never written.
#pragma once
#include <iterator>

#include "bits.h"
#include "report.h"

namespace bn3dlab::emu {

// Undefined bytes hold this pattern, a NaN in every float type. Writes through raw pointers are not seen,
// so bytes that no longer hold it are taken as written.
constexpr uint16_t kPoison = 0x7ffb;
inline uint8_t poison_at(int64_t offset) { return uint8_t(kPoison >> (offset & 1) * 8); }

inline void poison(uint8_t* base, int64_t from, int64_t to) {
    for (int64_t at = from; at < to; ++at) base[at] = poison_at(at);
}

class Ub {
public:
    void reset(int64_t size) {
        // The slack lets a whole register be copied from any offset.
        words_.assign(size / 2 + 2 * kVector, kPoison);
        // Aligned as on the chip, so that a kernel's own address arithmetic holds.
        bytes =
            reinterpret_cast<uint8_t*>((reinterpret_cast<uintptr_t>(words_.data()) + kVector - 1) / kVector * kVector);
        undefined_.reset(size + kVector, true);
    }

    void define(int64_t from, int64_t to) { undefined_.fill(from, to, false); }
    void mark_undefined(int64_t from, int64_t to) { undefined_.fill(from, to, true); }
    void undefine(int64_t from, int64_t to) {
        mark_undefined(from, to);
        poison(bytes, from, to);
    }

    // Of up to one register's bytes.
    Bits undefined(int64_t from, int64_t count, int element) {
        const Bits marked = undefined_.get(from) & leading(count);
        if (!any(marked)) return marked;
        const int64_t grain = std::max(element, 2);
        for (int64_t at = from + first_of(marked), end = from + end_of(marked); at < end; ++at) {
            if (bytes[at] != poison_at(at) && undefined_.at(at)) define(at / grain * grain, at / grain * grain + grain);
        }
        return undefined_.get(from) & marked;
    }

    // Bytes past `count` are undefined.
    void read(Register& into, int64_t from, int64_t count, int element) {
        memcpy(into.bytes, bytes + from, kVector);
        into.undefined = undefined(from, count, element) | ~leading(count);
    }

    void write(int64_t at, const Register& value, const Bits& where) {
        blend(bytes + at, value.bytes, where);
        undefined_.put(at, value.undefined, where);
        const Bits lost = value.undefined & where;
        for (int i = first_of(lost), end = end_of(lost); i < end; ++i) {
            if (test(lost, i)) bytes[at + i] = poison_at(at + i);
        }
    }

    uint8_t* bytes = nullptr;

private:
    std::vector<uint16_t> words_;
    Bitmap undefined_;
};

// Written bytes are kept as intervals, so that a huge, lazily mapped allocation costs nothing.
struct Allocation {
    std::string name;
    int64_t begin = 0, end = 0;
    bool poisoned = false;  // made by aclrtMalloc, which fills it with the pattern
    std::map<int64_t, int64_t> written;

    void write(int64_t from, int64_t to) {
        auto next = written.upper_bound(from);
        auto run = next != written.begin() && std::prev(next)->second >= from ? std::prev(next)
                                                                              : written.emplace_hint(next, from, to);
        for (; next != written.end() && next->first <= to; next = written.erase(next)) to = std::max(to, next->second);
        run->second = std::max(run->second, to);
    }

    template <class F>
    void each_unwritten(int64_t from, int64_t to, F visit) const {
        auto next = written.upper_bound(from);
        if (next != written.begin()) from = std::max(from, std::prev(next)->second);
        for (; from < to; from = next++->second) {
            visit(from, next == written.end() ? to : std::min(to, next->first));
            if (next == written.end()) break;
        }
    }
};

class Allocations {
public:
    // Overlapping ranges become one, as when an output is also an input.
    Allocation& add(std::string name, int64_t begin, int64_t end, bool initialised) {
        Allocation merged{std::move(name), begin, end, false, {}};
        if (initialised) merged.write(begin, end);
        for (auto old = by_end_.upper_bound(begin); old != by_end_.end() && old->second.begin < end;
             old = by_end_.erase(old)) {
            merged.name = old->second.name + "/" + merged.name;
            merged.begin = std::min(merged.begin, old->second.begin);
            merged.end = std::max(merged.end, old->second.end);
            for (const auto& [from, to] : old->second.written) merged.write(from, to);
        }
        Allocation& slot = by_end_[merged.end];
        return slot = std::move(merged);
    }

    Allocation* holding(int64_t address) {
        const auto found = by_end_.upper_bound(address);
        return found != by_end_.end() && found->second.begin <= address ? &found->second : nullptr;
    }

    void remove(int64_t end) { by_end_.erase(end); }

private:
    std::map<int64_t, Allocation> by_end_;
};

inline int64_t address_of(const void* pointer) { return static_cast<int64_t>(reinterpret_cast<uintptr_t>(pointer)); }

}  // namespace bn3dlab::emu
