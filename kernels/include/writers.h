// Two ways to write a run of elements in order, two vectors at a time.
#pragma once
#include "include/simd.h"

namespace bn3dlab {

// Without Stream: for any address, and runs with partial vectors between the whole ones.
template <class T, bool Stream = false>
class PlainWriter {
    // A streaming store must be aligned, and malloc promises 16 bytes.
    using Sixteen = uint32_t __attribute__((vector_size(16)));
    using Piece = std::conditional_t<Stream, Sixteen, Bits>;

public:
    static bool takes(const T* begin) { return !Stream || reinterpret_cast<uintptr_t>(begin) % sizeof(Piece) == 0; }

    explicit PlainWriter(T*) {}

    BN3DLAB_INLINE void put(T* to, Vec a, Vec b) {
        Bits packed[sizeof(T) / 2];
        pack<T>(a, b, packed);
        for (size_t at = 0; at < sizeof packed; at += sizeof(Piece))
            write<Stream>(reinterpret_cast<char*>(to) + at, read<Piece>(reinterpret_cast<char*>(packed) + at));
    }

    void finish(T*) {
        if (Stream) finish_streaming();
    }
};

// For a run of whole pairs that starts on a multiple of 4 bytes. Streaming stores must be aligned, and numpy's
// arrays are not. Moving the loop to the output's alignment would make row sums depend on an address, and
// could suit only one of two outputs. So each store takes the end of the previous register and the start of this.
template <class T, bool Stream>
class AlignedWriter {
public:
    static bool takes(const T* begin) { return reinterpret_cast<uintptr_t>(begin) % 4 == 0; }

    explicit AlignedWriter(T* begin)
        : begin_(begin), offset_(reinterpret_cast<uintptr_t>(begin) % sizeof(Bits)), funnel_(offset_ / 4) {}

    BN3DLAB_INLINE void put(T* to, Vec a, Vec b) {
        Bits packed[sizeof(T) / 2];
        pack<T>(a, b, packed);
        for (size_t n = 0; n < sizeof(T) / 2; ++n) {
            char* at = reinterpret_cast<char*>(to) + n * sizeof(Bits);
            // What lies before the run belongs to another thread, or to no array.
            if (n == 0 && __builtin_expect(to == begin_, 0))
                write<false>(at, packed[n]);
            else
                write<Stream>(at - offset_, funnel_(previous_, packed[n]));
            previous_ = packed[n];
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

// The faster one for a run of whole pairs. With AVX2's 16 registers, what AlignedWriter holds makes a kernel spill.
// That pays only for streaming fp32, which runs at half the speed in 16-byte pieces.
template <class T, bool Stream>
using WholeWriter =
    std::conditional_t<kLanes == 8 && !(Stream && sizeof(T) == 4), PlainWriter<T, Stream>, AlignedWriter<T, Stream>>;

}  // namespace bn3dlab
