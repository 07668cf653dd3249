// fp32 vectors, and loads and stores that widen and narrow. Only this file and pairs.h have intrinsics.
#pragma once
#include <string.h>

#include <type_traits>

#include "include/lanes.h"

#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(__clang__) && !defined(_IMMINTRIN_H_INCLUDED)
// g++ spends about a second on <immintrin.h>, mostly on AVX-512. The other parts ask only for its guard,
// which is released so that a kernel can still include the whole.
#include <smmintrin.h>
#define _IMMINTRIN_H_INCLUDED
#include <avxintrin.h>
#include <avx2intrin.h>
#include <f16cintrin.h>
#include <fmaintrin.h>
#undef _IMMINTRIN_H_INCLUDED
#elif defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define BN3DLAB_INLINE inline __attribute__((always_inline))

namespace bn3dlab {

// g++ 12 has no __bf16, so the 16-bit types are plain bits.
using fp32 = float;
struct fp16 {
    uint16_t bits;
};
struct bf16 {
    uint16_t bits;
};

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

// Subtracting +0 keeps the sign of -0; adding it would not.
BN3DLAB_INLINE Vec splat(float value) { return value - Vec{}; }

BN3DLAB_INLINE Ints lane_numbers() {
    Ints numbers{};
    for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
    return numbers;
}

// a * b + c with one rounding on every machine, so that the bits do not depend on the CPU.
BN3DLAB_INLINE Vec fused(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && defined(__FMA__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    for (int lane = 0; lane < kLanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    return c;
#endif
}

#if defined(__FMA__) || defined(__aarch64__)
constexpr bool kHasFused = true;
#else
constexpr bool kHasFused = false;
#endif

// Every lane has this bit set.
BN3DLAB_INLINE bool all_have(Bits v, uint32_t bit) {
#if defined(__AVX512F__)
    return !_mm512_testn_epi32_mask((__m512i)v, (__m512i)(Bits{} + bit));
#elif defined(__AVX2__)
    return _mm256_testc_si256((__m256i)v, (__m256i)(Bits{} + bit));
#elif defined(__aarch64__)
    return vminvq_u32(v & bit);
#else
    return v[0] & v[1] & v[2] & v[3] & bit;
#endif
}

// Every magnitude is from 2^-63 to under 2^65, so no lane is Inf, NaN, zero or tiny. Those are the exponents whose
// top bit is set after adding 64. One test for several vectors spares each the care that store() takes.
template <int N>
BN3DLAB_INLINE bool all_ordinary(const Vec (&v)[N]) {
    Bits all = ~Bits{};
    for (int n = 0; n < N; ++n) all &= (Bits)v[n] + (64u << 23);
    return all_have(all, 1u << 30);
}

namespace detail {

// g++ 12 splits __builtin_convertvector into several shuffles where x86 has one instruction.
BN3DLAB_INLINE Bits extend(Halves h) {
#if defined(__AVX512F__)
    return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)h);
#elif defined(__AVX2__)
    return (Bits)_mm256_cvtepu16_epi32((__m128i)h);
#elif defined(__aarch64__)
    return vmovl_u16(h);
#else
    return __builtin_convertvector(h, Bits);
#endif
}

// Every lane must be below 2^16.
BN3DLAB_INLINE Halves shorten(Bits b) {
#if defined(__AVX512F__)
    return (Halves)_mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)b);
#elif defined(__AVX2__)
    return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)b), _mm256_extracti128_si256((__m256i)b, 1));
#else
    return __builtin_convertvector(b, Halves);
#endif
}

BN3DLAB_INLINE Vec widen(Halves h, bf16) {
#if defined(__AVX512BW__)
    // One shuffle puts each value in the upper half of its lane and clears the lower.
    return (Vec)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)(lane_numbers() << 16),
                                               _mm512_castsi256_si512((__m256i)h));
#elif defined(__AVX2__) && !defined(__AVX512F__)
    // The load unit does the broadcast, which leaves one shuffle within each half; an index with its top bit set gives
    // 0.
    const Bits bytes = (Bits)lane_numbers() * 0x02020000 + 0x01008080;
    return (Vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)h), (__m256i)bytes);
#else
    return (Vec)(extend(h) << 16);
#endif
}

BN3DLAB_INLINE Vec widen(Halves h, fp16) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, (__m256i)h);
#elif defined(__AVX2__) && defined(__F16C__)
    return _mm256_cvtph_ps((__m128i)h);
#elif defined(__aarch64__)
    return vcvt_f32_f16(vreinterpret_f16_u16(h));
#else
    // The product moves the exponent bias from 15 to 127, and normalises subnormals on the way.
    const Bits wide = extend(h), magnitude = (wide & 0x7fff) << 13;
    const Bits scaled = (Bits)((Vec)magnitude * 0x1p112f);
    return (Vec)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : scaled) | (wide & 0x8000) << 16);
#endif
}

// Narrowing rounds ties to even and overflows to Inf. The only NaN that arrives is 0x7fc00000.
BN3DLAB_INLINE Bits rounded_upper_half(Vec v) { return ((Bits)v + 0x7fff + ((Bits)v >> 16 & 1)) >> 16; }

template <bool Ordinary>
BN3DLAB_INLINE Halves narrow(Vec v, bf16) {
#if defined(__AVX512BF16__)
    if (Ordinary) return (Halves)_mm512_cvtneps_pbh(v);  // it would flush a subnormal
#endif
    return shorten(rounded_upper_half(v));
}

template <bool Ordinary>
BN3DLAB_INLINE Halves narrow(Vec v, fp16) {
#if defined(__AVX512F__)
    return (Halves)_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__) && defined(__F16C__)
    return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
    return vreinterpret_u16_f16(vcvt_f16_f32(v));
#else
    const Bits b = (Bits)v & 0x7fffffff;
    const Bits normal = (b - (112u << 23) + 0xfff + (b >> 13 & 1)) >> 13;
    // One ULP of 0.5f is fp16's smallest subnormal, so the addition does the rounding.
    const Bits subnormal = (Bits)((Vec)b + 0.5f) - 0x3f000000;
    const Bits beyond = b > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
    return shorten((b >= 0x47800000 ? beyond : b < 0x38800000 ? subnormal : normal) | ((Bits)v >> 16 & 0x8000));
#endif
}

// A NaN's sign and payload follow the operand order that the compiler chose, which differs between
// loops. One NaN for all keeps the bits the same in every configuration and on every CPU.
BN3DLAB_INLINE Vec one_nan(Vec v) { return v != v ? splat(__builtin_nanf("")) : v; }

BN3DLAB_INLINE Bits join(Halves low, Halves high) {
#if defined(__AVX512F__)
    return (Bits)_mm512_maskz_inserti64x4(0xff, _mm512_castsi256_si512((__m256i)low), (__m256i)high, 1);
#elif defined(__AVX2__)
    return (Bits)_mm256_set_m128i((__m128i)high, (__m128i)low);
#else
    using Pair = uint64_t __attribute__((vector_size(16)));
    return (Bits)Pair{(uint64_t)low, (uint64_t)high};
#endif
}

template <class V>
BN3DLAB_INLINE void write_past_cache(void* to, V v) {
#if defined(__SSE2__)
    if constexpr (sizeof v == 8) _mm_stream_si64((long long*)to, (long long)v);
    if constexpr (sizeof v == 16) _mm_stream_si128((__m128i*)to, (__m128i)v);
#if defined(__AVX2__)
    if constexpr (sizeof v == 32) _mm256_stream_si256((__m256i*)to, (__m256i)v);
#endif
#if defined(__AVX512F__)
    if constexpr (sizeof v == 64) _mm512_stream_si512((__m512i*)to, (__m512i)v);
#endif
#elif defined(__aarch64__)
    // The only non-temporal store takes a pair of registers.
    if constexpr (sizeof v == 16)
        asm("stnp %d1, %d2, %0" : "=Q"(*(V*)to) : "w"(v), "w"(vget_high_f32((float32x4_t)v)));
    else
        asm("stnp %s1, %s2, %0" : "=Q"(*(V*)to) : "w"(v), "w"(vext_u16(v, v, 2)));
#else
    memcpy(to, &v, sizeof v);
#endif
}

}  // namespace detail

template <class V>
BN3DLAB_INLINE V read(const void* from) {
    V v;
    memcpy(&v, from, sizeof v);
    return v;
}

// A streaming write needs an address aligned to its own size, and finish_streaming() afterwards.
template <bool Stream, class V>
BN3DLAB_INLINE void write(void* to, V v) {
    if constexpr (Stream)
        detail::write_past_cache(to, v);
    else
        memcpy(to, &v, sizeof v);
}

// x86 does not order streaming stores before the store that tells another thread they are done.
BN3DLAB_INLINE void finish_streaming() {
#if defined(__SSE2__)
    _mm_sfence();
#endif
}

template <class T>
BN3DLAB_INLINE Vec load(const T* from) {
    if constexpr (sizeof(T) == 4)
        return read<Vec>(from);
    else
        return detail::widen(read<Halves>(from), T{});
}

// Ordinary promises that all_ordinary() holds for v.
template <bool Stream = false, bool Ordinary = false, class T>
BN3DLAB_INLINE void store(T* to, Vec v) {
    if (!Ordinary) v = detail::one_nan(v);
    if constexpr (sizeof(T) == 4)
        write<Stream>(to, v);
    else
        write<Stream>(to, detail::narrow<Ordinary>(v, T{}));
}

// The first `count` lanes, from 0 to kLanes; the others are zero. Nothing past them is touched.
template <class T>
BN3DLAB_INLINE Vec load_first(const T* from, int64_t count) {
#if defined(__AVX512BW__) && defined(__AVX512VL__)
    const __mmask16 lanes = (1u << count) - 1;
    if constexpr (sizeof(T) == 4)
        return _mm512_maskz_loadu_ps(lanes, from);
    else
        return detail::widen((Halves)_mm256_maskz_loadu_epi16(lanes, from), T{});
#else
    if (count == kLanes) return load(from);
    T padded[kLanes]{};
    memcpy(padded, from, count * sizeof(T));
    return load(padded);
#endif
}

template <class T>
BN3DLAB_INLINE void store_first(T* to, Vec v, int64_t count) {
    T whole[kLanes];
    store(whole, v);
#if defined(__AVX512BW__) && defined(__AVX512VL__)
    const __mmask16 lanes = (1u << count) - 1;
    if constexpr (sizeof(T) == 4)
        _mm512_mask_storeu_ps(to, lanes, read<Vec>(whole));
    else
        _mm256_mask_storeu_epi16(to, lanes, read<__m256i>(whole));
#else
    if (count == kLanes)
        memcpy(to, whole, sizeof whole);
    else
        memcpy(to, whole, count * sizeof(T));
#endif
}

// A scalar result as store() would write it.
BN3DLAB_INLINE float narrowed(double value) { return value != value ? __builtin_nanf("") : static_cast<float>(value); }

// Lane n where bit first + n is set, else +0. A select, since a product with 0 would let Inf and NaN through.
BN3DLAB_INLINE Vec where_set(uint32_t bits, Vec v, int first = 0) {
#if defined(__AVX512F__)
    return _mm512_maskz_mov_ps(static_cast<__mmask16>(bits >> first), v);
#else
    // The constant is shifted and not the bits, so that adjacent vectors share one broadcast.
    const Bits own = (Bits{} + 1) << (Bits)(lane_numbers() + first);
    return (Vec)((Bits)v & (Bits)((own & bits) == own));
#endif
}

// Sixteen lanes on every machine, added up in one order, so that a sum's bits do not depend on the CPU.
struct Sum16 {
    static constexpr int kParts = 16 / kLanes;
    Vec parts[kParts]{};

    // Where the n-th vector of a run belongs.
    BN3DLAB_INLINE Vec& operator[](int n) { return parts[n % kParts]; }

    BN3DLAB_INLINE float total() const {
#if defined(__AVX512F__)
        const __m512d all = (__m512d)parts[0];
        const __m256 eight =
            (__m256)_mm512_maskz_extractf64x4_pd(0xf, all, 0) + (__m256)_mm512_maskz_extractf64x4_pd(0xf, all, 1);
#elif defined(__AVX2__)
        const __m256 eight = parts[0] + parts[1];
#endif
#if defined(__AVX2__)
        const __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
        const __m128 two = four + _mm_movehl_ps(four, four);
        return two[0] + two[1];
#else
        const Vec four = (parts[0] + parts[2]) + (parts[1] + parts[3]);
        return (four[0] + four[2]) + (four[1] + four[3]);
#endif
    }
};

// The last `lanes` lanes of one register, followed by the first lanes of the next.
class Funnel {
public:
    explicit Funnel(int lanes) : from_(lane_numbers() + (static_cast<int>(kLanes) - lanes)) {}

    BN3DLAB_INLINE Bits operator()(Bits a, Bits b) const {
#if defined(__AVX512F__)
        return (Bits)_mm512_permutex2var_epi32((__m512i)a, (__m512i)from_, (__m512i)b);
#elif defined(__AVX2__)
        const Bits blend = lane_numbers() >= from_[0] ? a : b;
        return (Bits)_mm256_permutevar8x32_epi32((__m256i)blend, (__m256i)from_);
#elif defined(__aarch64__)
        return (Bits)vqtbl2q_u8({{(uint8x16_t)a, (uint8x16_t)b}}, (uint8x16_t)(from_ * 0x04040404 + 0x03020100));
#else
        const Bits both[2]{a, b};
        return read<Bits>(reinterpret_cast<const uint32_t*>(both) + from_[0]);
#endif
    }

private:
    Ints from_;
};

// The elements before the first one that starts a cache line.
template <class T>
int64_t elements_to_line(const T* at) {
    return -reinterpret_cast<uintptr_t>(at) % kLineBytes / sizeof(T);
}

enum Cache { kL2 = 2, kL1 = 3 };  // as __builtin_prefetch numbers them

// Asks for Bytes bytes, `ahead` bytes past `at`. A prefetch cannot fault, so it may pass the array's end.
template <int64_t Bytes, Cache Into = kL1>
BN3DLAB_INLINE void prefetch(const void* at, int64_t ahead) {
    for (int64_t line = 0; line < Bytes; line += kLineBytes)
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(at) + ahead + line), 0, Into);
}

}  // namespace bn3dlab
