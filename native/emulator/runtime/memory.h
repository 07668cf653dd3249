// UB and the allocations in GM, with which of their bytes were never written.
#pragma once
#include <map>

#include "bits.h"
#include "report.h"

namespace bn3dlab::emu {

// Undefined bytes hold this pattern, a NaN in every float type. Writes through raw pointers are not seen
// in a stand-alone program, so bytes that no longer hold it are taken as written.
constexpr uint16_t kPoison = 0x7ffb;
inline uint8_t poison_at(int64_t offset) { return uint8_t(kPoison >> (offset & 1) * 8); }

void poison(uint8_t* base, int64_t from, int64_t to);

// Up to 32 bytes of a mask, bit by bit.
struct MaskBytes {
    Bits on = {}, undefined = {};
};

class Ub {
public:
    void reset(int64_t size);
    void define(int64_t from, int64_t to) { undefined_.fill(from, to, false); }
    void mark_undefined(int64_t from, int64_t to);
    void undefine(int64_t from, int64_t to);

    HOT bool is_defined(int64_t from, int64_t count) const { return !undefined_.any_of(from, count); }
    // Of up to one register's bytes.
    HOT Bits undefined(int64_t from, int64_t count, int element) {
        const Bits marked = undefined_.get(from) & leading(count);
        return any(marked) ? still_undefined(from, marked, element) : marked;
    }

    // Bytes past `count` are undefined.
    void read(Register& into, int64_t from, int64_t count, int element);
    void write(int64_t at, const Register& value, const Bits& where);
    // The commonest write: a register's first `count` bytes, all defined.
    HOT void write_defined(int64_t at, const uint8_t* value, int count) {
        if (count == kVector) return copy_vector(bytes + at, value), undefined_.put(at, kNone, kAll);
        memcpy(bytes + at, value, count);
        undefined_.put(at, kNone, leading(count));
    }
    // The bytes after the first `known` are undefined.
    void move(int64_t to, int64_t from, int64_t count, int64_t known);
    void taint(int64_t from, int64_t to);  // undefines what has just been stored

    // A comparison's last byte may be defined in part. To all but these two, such a byte is undefined.
    MaskBytes read_mask(int64_t from, int count);
    void write_mask(int64_t at, int count, const MaskBytes&);
    bool has_partial_bytes() const { return !partial_.empty(); }

    uint8_t* bytes = nullptr;
    // Once a read has run past its buffer, undefined results keep their values, which may be those of a card.
    bool keeps_values = false;

private:
    struct PartialByte {
        int64_t at;
        uint8_t on, undefined;
    };

    Bits still_undefined(int64_t from, const Bits& marked, int element);
    void lose(int64_t at);
    void forget_partial(int64_t from, int64_t to);

    std::vector<uint16_t> words_;
    Bitmap undefined_;
    std::vector<uint8_t> kept_;  // how each undefined byte differs from the pattern; empty while none does
    std::vector<PartialByte> partial_;
};

struct Interval {
    int64_t from = INT64_MAX, to = 0;

    void include(int64_t low, int64_t high) { from = std::min(from, low), to = std::max(to, high); }
};

// Written bytes are kept as intervals, so that a huge, lazily mapped allocation costs nothing.
struct Allocation {
    std::string name;
    int64_t begin = 0, end = 0;
    bool poisoned = false;  // made by aclrtMalloc, which fills it with the pattern
    std::map<int64_t, int64_t> written;

    bool holds_arguments = false;  // such as the tiling data, which steer a kernel alike with and without values
    bool is_scratch = false;       // a workspace, in which nothing is a result
    Interval launch_reads{}, launch_writes{};  // by the running launch
    int64_t last_copy = 0;                     // where it started

    void write(int64_t from, int64_t to);
    void forget(int64_t from, int64_t to);  // they count as never written again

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
    Allocation& add(std::string name, int64_t begin, int64_t end, bool initialised);
    Allocation* holding(int64_t address);
    void remove(int64_t end);
    std::map<int64_t, Allocation>& by_end() { return by_end_; }

private:
    std::map<int64_t, Allocation> by_end_;
};

inline int64_t address_of(const void* pointer) { return static_cast<int64_t>(reinterpret_cast<uintptr_t>(pointer)); }

}  // namespace bn3dlab::emu
