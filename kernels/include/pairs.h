// Two vectors of adjacent elements: the unit in which a 16-bit type fills a register.
#pragma once
#include "include/dropout.h"

namespace bn3dlab {

constexpr int64_t kPairLanes = 2 * kLanes;

struct Pair {
    Vec vectors[2];

    BN3DLAB_INLINE Vec& operator[](int n) { return vectors[n]; }
    BN3DLAB_INLINE Vec operator[](int n) const { return vectors[n]; }
};

// A pair as it lies in memory: two registers of fp32, or one of a 16-bit type.
template <class T>
struct Packed {
    Bits registers[sizeof(T) / 2];
};

// Keeps the compiler from folding a load or a store into another instruction. With AVX2, g++ would load a value
// again for each of its uses.
template <class V>
BN3DLAB_INLINE V in_register(V v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    asm("" : "+x"(v));
#endif
    return v;
}

// The lanes are in the order that is cheapest for T. in_order<T>() puts them in the order of memory.
template <class T>
BN3DLAB_INLINE Pair load_pair(const T* from) {
    return {{load(from), load(from + kLanes)}};
}

template <class T>
BN3DLAB_INLINE Pair in_order(Pair pair) {
    return pair;
}

// Dropout of the p-th of the pairs that `kept` covers, for lanes in load_pair()'s order.
template <class T>
BN3DLAB_INLINE Pair dropped(Pair pair, const Dropout& dropout, uint32_t kept, int p) {
    return {{dropout.apply(kept, 2 * p, pair[0]), dropout.apply(kept, 2 * p + 1, pair[1])}};
}

template <class T>
BN3DLAB_INLINE Pair load_dropped(const T* from, const Dropout& dropout, uint32_t kept, int p) {
    return dropped<T>(load_pair(from), dropout, kept, p);
}

// For lanes in load_pair()'s order. Unlike store(), this may keep a NaN's sign and payload. For bf16 the lower half
// of a NaN must be zero, as it is when the NaN came from bf16 or from arithmetic, or rounding could carry it away.
template <class T>
BN3DLAB_INLINE Packed<T> pack_pair(Pair pair) {
    if constexpr (sizeof(T) == 4)
        return {{(Bits)pair[0], (Bits)pair[1]}};
    else
        return {{detail::join(detail::narrow<false>(pair[0], T{}), detail::narrow<false>(pair[1], T{}))}};
}

#if defined(__AVX512BF16__) && defined(__AVX512DQ__)

template <>
BN3DLAB_INLINE Packed<bf16> pack_pair(Pair pair) {
    // The conversion would flush a subnormal. Unlike all_ordinary(), this test lets dropout's zeros pass.
    constexpr int kNanOrSubnormal = 0xa1;
    const __mmask16 in_first = _mm512_fpclass_ps_mask(pair[0], kNanOrSubnormal);
    if (__builtin_expect(_mm512_kortestz(in_first, _mm512_fpclass_ps_mask(pair[1], kNanOrSubnormal)), 1))
        return {{(Bits)_mm512_cvtne2ps_pbh(pair[1], pair[0])}};
    const auto carefully = [](Vec v) { return detail::narrow<false>(detail::one_nan(v), bf16{}); };
    return {{detail::join(carefully(pair[0]), carefully(pair[1]))}};
}

#elif defined(__AVX512BW__)

// One shuffle gathers the upper halves of both vectors' lanes.
template <>
BN3DLAB_INLINE Packed<bf16> pack_pair(Pair pair) {
    const auto rounded = [](Bits b) { return (__m512i)(b + 0x7fff + (b >> 16 & 1)); };
    const Bits upper_halves = (Bits)lane_numbers() * 0x00040004 + 0x00030001;
    return {{(Bits)_mm512_permutex2var_epi16(rounded((Bits)pair[0]), (__m512i)upper_halves, rounded((Bits)pair[1]))}};
}

#elif defined(__AVX2__) && !defined(__AVX512F__)

// bf16 has the even elements in one vector and the odd ones in the other, so that nothing moves between lanes.
// With AVX-512 a pair is wider than a Sum16, whose order of additions this would change.
namespace detail {
BN3DLAB_INLINE Pair even_and_odd(Bits both) { return {{(Vec)(both << 16), (Vec)(both & 0xffff0000)}}; }

// Dropout of a pair whose dropped elements are +0 already.
BN3DLAB_INLINE Pair scaled(Pair pair, const Dropout& dropout) {
    return {{dropout.apply(~0u, 0, pair[0]), dropout.apply(~0u, 0, pair[1])}};
}
}  // namespace detail

template <>
BN3DLAB_INLINE Pair load_pair(const bf16* from) {
    return detail::even_and_odd(in_register(read<Bits>(from)));
}

template <>
BN3DLAB_INLINE Pair in_order<bf16>(Pair pair) {
    const Vec low = _mm256_unpacklo_ps(pair[0], pair[1]), high = _mm256_unpackhi_ps(pair[0], pair[1]);
    return {{_mm256_permute2f128_ps(low, high, 0x20), _mm256_permute2f128_ps(low, high, 0x31)}};
}

template <>
BN3DLAB_INLINE Pair dropped<bf16>(Pair pair, const Dropout& dropout, uint32_t kept, int p) {
    if (!IS_NEED_DROP) return pair;
    for (int n = 0; n < 2; ++n) {
        const Bits own = (Bits{} + 1) << (Bits)(2 * lane_numbers() + (p * static_cast<int>(kPairLanes) + n));
        pair[n] = (Vec)((Bits)pair[n] & (Bits)((own & kept) == own));
    }
    return detail::scaled(pair, dropout);
}

template <>
BN3DLAB_INLINE Pair load_dropped(const bf16* from, const Dropout& dropout, uint32_t kept, int p) {
    if (!IS_NEED_DROP) return load_pair(from);
    // Each half of the register takes its byte of the mask, and each element its bit. sign() then keeps or clears.
    const __m256i byte = _mm256_set_m128i(_mm_set1_epi8(2 * p + 1), _mm_set1_epi8(2 * p));
    const __m256i bit = _mm256_broadcastsi128_si256(_mm_setr_epi16(1, 2, 4, 8, 16, 32, 64, 128));
    const __m256i own = _mm256_shuffle_epi8(_mm256_set1_epi32(kept), byte) & bit;
    return detail::scaled(detail::even_and_odd((Bits)_mm256_sign_epi16(read<__m256i>(from), own)), dropout);
}

// A masked load looks only at each lane's top bit, so a shift is all that it needs.
template <>
BN3DLAB_INLINE Pair load_dropped(const fp32* from, const Dropout& dropout, uint32_t kept, int p) {
    if (!IS_NEED_DROP) return load_pair(from);
    const Bits last = (Bits{} + kept) << (Bits)(7 - lane_numbers());  // for the last of the four vectors
    Pair pair;
    for (int n = 0; n < 2; ++n) pair[n] = _mm256_maskload_ps(from + n * kLanes, (__m256i)(last << (3 - 2 * p - n) * 8));
    return detail::scaled(pair, dropout);
}

template <>
BN3DLAB_INLINE Packed<bf16> pack_pair(Pair pair) {
    using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));
    const Bits even = (Bits)pair[0], odd = (Bits)pair[1];
    const Shorts upper = (Shorts)_mm256_blend_epi16((__m256i)(even >> 16), (__m256i)odd, 0xaa);
    const Shorts lower = (Shorts)_mm256_blend_epi16((__m256i)even, (__m256i)(odd << 16), 0xaa);
    // The lower half's top bit rounds up. Taking 1 from it first where the upper half is even sends ties there.
    const Shorts up = (Shorts)_mm256_subs_epu16((__m256i)lower, (__m256i)(~upper & 1)) >> 15;
    return {{(Bits)(upper + up)}};
}

#endif

}  // namespace bn3dlab
