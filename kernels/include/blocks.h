// Loads and stores of N adjacent vectors, with one test for all of them in place of the care that store() takes.
#pragma once
#include "include/simd.h"

namespace bn3dlab {

// a - b, for an `a` that was loaded as T. AMD's cores convert fp16 on their adders, so there a multiplier subtracts.
template <class T>
BN3DLAB_INLINE Vec difference(Vec a, Vec b) {
    return std::is_same_v<T, fp16> && kHasFused ? fused(a, splat(1), -b) : a - b;
}

// In memory order.
template <class T, int N, bool Paired>
struct Block {
    // Lane j of the n-th vector holds element first(n) + j * kStride.
    static constexpr int64_t kStride = 1;
    static constexpr int64_t first(int n) { return n * kLanes; }

    static BN3DLAB_INLINE Vec get(const T* from, int n) { return load(from + first(n)); }

    // Unless all are ordinary, this writes nothing and gives false.
    template <bool Stream>
    static BN3DLAB_INLINE bool put_ordinary(T* to, const Vec (&v)[N]) {
        if (__builtin_expect(!all_ordinary(v), 0)) return false;
#pragma GCC unroll 8
        for (int n = 0; n < N; ++n) store<Stream, true>(to + first(n), v[n]);
        return true;
    }

    template <bool Stream>
    static BN3DLAB_INLINE void put(T* to, const Vec (&v)[N]) {
#pragma GCC unroll 8
        for (int n = 0; n < N; ++n) store<Stream>(to + first(n), v[n]);
    }
};

// Two bf16 share a 32-bit lane. A register's even elements as one vector, and its odd ones as the next, need no
// shuffle on the way in or out.
template <int N>
struct Block<bf16, N, true> {
    static_assert(N % 2 == 0);
    static constexpr int64_t kStride = 2;
    static constexpr int64_t first(int n) { return n / 2 * 2 * kLanes + n % 2; }

    static BN3DLAB_INLINE Vec get(const bf16* from, int n) {
        const Bits both = read<Bits>(from + first(n - n % 2));
        return (Vec)(n % 2 ? both & 0xffff0000 : both << 16);
    }

    // v rounded to bf16, in fp32. The sum v 2^16 - v has room for the upper 8 bits of -v only, and the second step
    // takes v 2^16 away exactly. On a tie v 2^16 is an even multiple of the sum's last place, so ties go to even.
    // Zeros, subnormals, NaN and all from 2^65 up give a result that is not ordinary.
    static BN3DLAB_INLINE Bits rounded(Vec v) { return (Bits)fused(v, splat(0x1p16f), -fused(v, splat(0x1p16f), -v)); }

    template <bool Stream>
    static BN3DLAB_INLINE bool put_ordinary(bf16* to, const Vec (&v)[N]) {
        Bits packed[N / 2], all = ~Bits{};
#pragma GCC unroll 8
        for (int n = 0; n < N; n += 2) {
            packed[n / 2] = rounded(v[n]) >> 16 | rounded(v[n + 1]);
            all &= packed[n / 2] + (64u << 23 | 64u << 7);  // as all_ordinary(), in both halves
        }
        if (__builtin_expect(!all_have(all & all << 16, 1u << 30), 0)) return false;
#pragma GCC unroll 8
        for (int n = 0; n < N; n += 2) write<Stream>(to + first(n), packed[n / 2]);
        return true;
    }

    template <bool Stream>
    static BN3DLAB_INLINE void put(bf16* to, const Vec (&v)[N]) {
        const auto half = [&](int n) { return detail::rounded_upper_half(detail::one_nan(v[n])); };
#pragma GCC unroll 8
        for (int n = 0; n < N; n += 2) write<Stream>(to + first(n), half(n) | half(n + 1) << 16);
    }
};

}  // namespace bn3dlab
