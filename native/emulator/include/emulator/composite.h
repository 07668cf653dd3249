// A composite call: one that the vendor builds from many instructions, or that moves single elements about.
// It is one record, with the bytes that it touches and a number of steps. Its values are computed here, in double,
// and rounded once, so they are nearer the true ones than a card's.
#pragma once
#include "repeats.h"
#include "scratch.h"

namespace AscendC::detail {

// A number that knows whether it comes from bytes never written.
struct Real {
    Real(double given = 0, bool lost = false) : value(given), undefined(lost) {}
    double value;
    bool undefined;
};
inline Real operator+(Real a, Real b) { return {a.value + b.value, a.undefined || b.undefined}; }
inline Real operator-(Real a, Real b) { return {a.value - b.value, a.undefined || b.undefined}; }
inline Real operator*(Real a, Real b) { return {a.value * b.value, a.undefined || b.undefined}; }
inline Real operator/(Real a, Real b) { return {a.value / b.value, a.undefined || b.undefined}; }
inline Real larger(Real a, Real b) {
    return {a.value > b.value || a.value != a.value ? a.value : b.value, a.undefined || b.undefined};
}
inline Real smaller(Real a, Real b) {
    return {a.value < b.value || a.value != a.value ? a.value : b.value, a.undefined || b.undefined};
}

template <class T>
struct Element {
    T value;
    bool undefined;
};

template <class T>
T* room_for(int64_t count) {
    return static_cast<T*>(emu::host_room(count * sizeof(T)));
}

template <class T>
Element<T> element(const LocalTensor<T>& tensor, int64_t index) {
    Element<T> found;
    const int64_t at = tensor.view.at + index * int64_t{sizeof(T)};
    found.undefined = emu::read_element(at, &found.value, sizeof(T)) || at >= tensor.view.end;
    return found;
}

template <class T>
void put(const LocalTensor<T>& tensor, int64_t index, const Element<T>& given) {
    emu::write_element(tensor.view.at + index * int64_t{sizeof(T)}, &given.value, sizeof(T), given.undefined);
}

template <class T>
Real real(const LocalTensor<T>& tensor, int64_t index) {
    const Element<T> found = element(tensor, index);
    return {static_cast<double>(found.value), found.undefined};
}

template <class T>
Real real(T scalar) {
    return {static_cast<double>(scalar), emu::is_undefined(emu::bits_of(scalar), sizeof(T))};
}

template <class T>
void put(const LocalTensor<T>& tensor, int64_t index, Real given) {
    double value = given.value;
    if constexpr (std::is_integral_v<T>) {
        put(tensor, index, Element<T>{__builtin_fabs(value) < 0x1p63 ? T(int64_t(value)) : T(0), given.undefined});
    } else {
        constexpr double kLargest = std::is_same_v<T, half> ? 0x1.ffcp15 : 0x1.fep127;
        if (sizeof(T) == 2 && !(__builtin_fabs(value) <= kLargest) && emu::saturates())
            value = value != value ? 0 : __builtin_copysign(kLargest, value);
        put(tensor, index, Element<T>{static_cast<T>(value), given.undefined});
    }
}

// `count` rows of `length` elements, `pitch` apart.
struct Shape {
    Shape(int64_t elements) : length(elements) {}
    Shape(int64_t rows, int64_t elements, int64_t step) : length(elements), count(rows), pitch(step) {}
    int64_t length, count = 1, pitch = 0;
};

// A high-level call's scratch: a tensor, or if there is none, the part of UB that the TPipe has not handed out.
using Scratch = const LocalTensor<uint8_t>*;

class Composite {
public:
    Composite(const char* name, emu::Site site) : call{name, site} { emu::composite_begin(call); }

    template <class T>
    Composite& reads(const LocalTensor<T>& tensor, Shape shape, int alignment = emu::kBlock) {
        return touch(tensor.view, shape, sizeof(T), alignment, false);
    }
    template <class T>
    Composite& writes(const LocalTensor<T>& tensor, Shape shape, int alignment = emu::kBlock) {
        return touch(tensor.view, shape, sizeof(T), alignment, true);
    }

    // An operand that offsets lead into. The tensor itself must start on a block.
    template <class T>
    Composite& starts(const LocalTensor<T>& tensor) {
        refused_ |= !emu::composite_aligned(tensor.view, call);
        return *this;
    }

    // Name it after the operands. The vendor's code takes at least a copy of the data, or all that there is.
    Composite& dirties(Scratch scratch, int64_t bytes, int64_t least) {
        if (refused_ || (!bytes && !least)) return *this;
        const emu::Local space = scratch ? scratch->view : emu::stack_buffer(call);
        const int64_t room = scratch ? scratch->GetSize() : space.end - space.at;
        emu::check_scratch(room, least, scratch, call);
        if (scratch || !emu::kIs950<>) emu::composite_scratch(space, room < bytes ? room : bytes, call);
        return *this;
    }

    // Source and destination may coincide exactly, and not overlap in part.
    template <class T>
    Composite& keeps_apart(const LocalTensor<T>& dst, const LocalTensor<T>& src, int64_t count) {
        const int64_t gap = dst.view.at - src.view.at;
        if (gap > 0 && gap < count * int64_t{sizeof(T)})
            emu::misuse("writes bytes that partly overlap its source", call);
        return *this;
    }

    bool refused() const { return refused_; }

    // It costs `steps` plain instructions on `bytes`. Returns whether to compute the values.
    bool emit(int steps, int64_t bytes) { return !refused_ && bytes > 0 && emu::composite_emit(steps, bytes); }

    const emu::Call call;

private:
    Composite& touch(const emu::Local& local, Shape shape, int size, int alignment, bool write) {
        refused_ |= !emu::composite_touch(local, {shape.length * size, shape.count, shape.pitch * size}, alignment,
                                          write, call);
        return *this;
    }

    bool refused_ = false;
};

template <class T>
constexpr bool kIsReal = std::is_same_v<T, half> || std::is_same_v<T, float>;
template <class T>
constexpr bool kIsNumber = kIsReal<T> || std::is_same_v<T, bfloat16_t> || std::is_integral_v<T>;

}  // namespace AscendC::detail
