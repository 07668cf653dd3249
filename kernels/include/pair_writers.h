// Two ways to write a run of elements in order, a pair at a time.
#pragma once
#include "include/integers.h"
#include "include/pairs.h"

namespace bn3dlab {

// With AVX2, fp16 is narrowed into half a register. Storing that is faster than joining two.
template <class T>
constexpr bool kComesInHalves = kLanes == 8 && std::is_same_v<T, fp16>;

// Without Stream: for any address, and runs with partial vectors between the whole ones.
// A streaming store must be aligned to its size, and malloc promises only 16 bytes: half a register of AVX2.
template <class T, bool Stream, bool InHalves = kComesInHalves<T>>
class PlainWriter {
    using Piece = std::conditional_t<InHalves, Halves, Bits>;

public:
    static bool takes(const T* begin) { return !Stream || reinterpret_cast<uintptr_t>(begin) % sizeof(Piece) == 0; }

    explicit PlainWriter(T*) {}

    BN3DLAB_INLINE void put(T* to, Pair pair) {
        if constexpr (kComesInHalves<T>) {
            // On Zen 3, a conversion straight to memory takes twice as long as a conversion and a store.
            for (int n = 0; n < 2; ++n)
                write<Stream>(to + n * kLanes, in_register(detail::narrow<false>(pair[n], T{})));
        } else {
            const Packed<T> packed = pack_pair<T>(pair);
            const char* from = reinterpret_cast<const char*>(&packed);
            for (size_t at = 0; at < sizeof packed; at += sizeof(Piece))
                write<Stream>(reinterpret_cast<char*>(to) + at, read<Piece>(from + at));
        }
    }

    void finish(T*) {
        if (Stream) finish_streaming();
    }
};

// For a run of whole pairs that starts on a multiple of 4 bytes. Streaming stores must be aligned, and numpy's
// arrays are not. Moving the loop to the output's alignment would make row sums depend on an address, and
// could suit only one of two outputs. So each store takes the end of the previous register and the start of this.
template <class T, bool Stream>
class ShiftingWriter {
public:
    static bool takes(const T* begin) { return reinterpret_cast<uintptr_t>(begin) % 4 == 0; }

    explicit ShiftingWriter(T* begin)
        : begin_(begin), offset_(reinterpret_cast<uintptr_t>(begin) % sizeof(Bits)), funnel_(offset_ / 4) {}

    BN3DLAB_INLINE void put(T* to, Pair pair) {
        const Packed<T> packed = pack_pair<T>(pair);
        for (size_t n = 0; n < sizeof(T) / 2; ++n) {
            char* at = reinterpret_cast<char*>(to) + n * sizeof(Bits);
            // What lies before the run belongs to another thread, or to no array.
            if (n == 0 && __builtin_expect(to == begin_, 0))
                write<false>(at, packed.registers[n]);
            else
                write<Stream>(at - offset_, funnel_(previous_, packed.registers[n]));
            previous_ = packed.registers[n];
        }
    }

    BN3DLAB_INLINE void finish(T* end) {
        write<false>(reinterpret_cast<char*>(end) - sizeof(Bits), previous_);
        if (Stream) finish_streaming();
    }

private:
    const T* begin_;
    int64_t offset_;
    Funnel funnel_;
    Bits previous_{};
};

// The faster one for a run of whole pairs that does not start on a multiple of a register's size. With AVX2, moving
// lanes between a register's halves is slow. That pays only for streaming fp32, which is far slower in halves.
template <class T, bool Stream>
using UnalignedWriter =
    std::conditional_t<kLanes == 8 && !(Stream && sizeof(T) == 4), PlainWriter<T, Stream, Stream || kComesInHalves<T>>,
                       ShiftingWriter<T, Stream>>;

inline bool is_aligned(const void* at) { return reinterpret_cast<uintptr_t>(at) % sizeof(Bits) == 0; }

inline bool has_nan(Vec v) {
    for (int lane = 0; lane < kLanes; ++lane)
        if (v[lane] != v[lane]) return true;
    return false;
}

// The writers store NaNs as they come. This makes them all the one that store() writes, and changes nothing else.
template <class T>
void unify_nans(T* at, T* end) {
    while (at < end) {
        const int64_t count = min(end - at, kLanes);
        store_first(at, load_first(at, count), count);
        at += count;
    }
}

}  // namespace bn3dlab
