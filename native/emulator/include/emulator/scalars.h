// What the scalar unit computes, the constants of the chip, and the vendor's small helpers for templates.
#pragma once
#include "standard.h"
#include "tensor_compute.h"

#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)

// The vendor's kernel_operator.h leaves these in the global namespace, and kernels rely on them.
constexpr uint32_t TWO = 2, THREE = 3, FOUR = 4, FIVE = 5, SIX = 6, SEVEN = 7, EIGHT = 8, NINE = 9, TWELVE = 12,
                   SIXTEEN = 16, THIRTY_TWO = 32;

namespace AscendC {

constexpr uint32_t VECTOR_REG_WIDTH = emu::kVector, VECTOR_REG_WIDTH_2XVL = 2 * emu::kVector,
                   ONE_BLOCK_SIZE = emu::kBlock;
constexpr uint16_t ONE_BLK_SIZE = emu::kBlock, ONE_REPEAT_BYTE_SIZE = emu::kVector;
constexpr int32_t DEFAULT_BLK_NUM = 8, DEFAULT_BLK_STRIDE = 1, BLOCK_CUBE = 16;
constexpr uint8_t DEFAULT_REPEAT_STRIDE = 8, HALF_DEFAULT_REPEAT_STRIDE = 4, MAX_REPEAT_TIMES = 255;
constexpr uint8_t DEFAULT_DATA_COPY_STRIDE = 0, B32_BYTE_SIZE = 4, B16_BYTE_SIZE = 2;
constexpr uint8_t B32_DATA_NUM_PER_BLOCK = 8, B32_DATA_NUM_PER_REPEAT = 64, ONE_BLK_FLOAT_NUM = 8;
constexpr uint32_t NCHW_CONV_ADDR_LIST_SIZE = 16, BRCB_BROADCAST_NUMBER = 8, MRG_SORT_ELEMENT_LEN = 4;
constexpr uint32_t TOTAL_UB_SIZE = (emu::kIs950<> ? 248 : 192) * 1024, F32_NEG_INF = 0xff800000;
constexpr uint64_t FULL_MASK = ~0ull, MASK_PLACEHOLDER = 0;
constexpr uint64_t MASK_PLACEHOLDER_LIST[2] = {};

constexpr uint32_t GetVecLen() { return emu::kVector; }
constexpr int16_t GetDataBlockSizeInBytes() { return emu::kBlock; }

template <class A, class B>
using IsSameType = std::is_same<A, B>;
template <bool condition, class A, class B>
using Conditional = std::conditional<condition, A, B>;
template <class T>
using PrimT = T;

template <class T, class... Allowed>
constexpr bool SupportType() {
    return (std::is_same_v<T, Allowed> || ...);
}

constexpr int32_t CeilDivision(int32_t a, int32_t b) { return b == 0 ? 0 : (a + b - 1) / b; }
constexpr uint32_t DivCeil(uint32_t a, uint32_t b) { return (a + b - 1) / b; }
constexpr uint32_t Ceil(uint32_t a, uint32_t b) { return (a + b - 1) / b; }
constexpr uint32_t AlignUp(uint32_t a, uint32_t b) { return DivCeil(a, b) * b; }

template <int bit>
inline int64_t GetBitCount(uint64_t value) {
    return __builtin_popcountll(bit ? value : ~value);
}
template <int bit>
inline int64_t ScalarGetCountOfValue(uint64_t value) {
    return GetBitCount<bit>(value);
}
template <int bit>
inline int64_t GetSFFValue(uint64_t value) {
    return __builtin_ffsll(static_cast<long long>(bit ? value : ~value)) - 1;
}
template <int bit>
inline int64_t ScalarGetSFFValue(uint64_t value) {
    return GetSFFValue<bit>(value);
}
inline int64_t CountLeadingZero(uint64_t value) { return value ? __builtin_clzll(value) : 64; }
inline int64_t ScalarCountLeadingZero(uint64_t value) { return CountLeadingZero(value); }

template <class T>
inline float ToFloat(const T& value) {
    return static_cast<float>(value);
}
inline bfloat16_t ToBfloat16(float value) { return value; }

inline float Cast(bfloat16_t value) { return value; }
template <emu::Type type, bool packed>
inline float Cast(emu::Narrow<type, packed> value) {
    return float(value);
}
inline bfloat16_t Cast(float value) { return value; }

template <class From, class To, RoundMode mode>
inline To ScalarCast(From value) {
    static_assert(std::is_same_v<From, float> ? SupportType<To, half, int32_t>()
                                              : SupportType<From, int32_t>() && SupportType<To, float>(),
                  "ScalarCast takes float to half or int32_t, and int32_t to float");
    return emu::bit_cast<To>(static_cast<emu::Unsigned<sizeof(To)>>(
        emu::convert_scalar({emu::type_of<To>(), emu::type_of<From>(), emu::Rounding(mode)}, emu::bits_of(value))));
}

template <class T>
struct NumericLimits {
    static constexpr T Max() {
        if constexpr (std::is_integral_v<T>) return T(~0ull >> (64 - 8 * sizeof(T) + std::is_signed_v<T>));
        return pick(0x1.ffcp15f, 0x1.fep127f, 0x1.fffffep127f);
    }
    static constexpr T Lowest() { return std::is_unsigned_v<T> ? T(0) : T(-Max() - std::is_integral_v<T>); }
    static constexpr T Min() { return std::is_integral_v<T> ? Lowest() : pick(0x1p-14f, 0x1p-126f, 0x1p-126f); }
    static constexpr T Infinity() { return T(__builtin_inff()); }
    static constexpr T NegativeInfinity() { return T(-__builtin_inff()); }
    static constexpr T QuietNaN() { return T(__builtin_nanf("")); }

#define BN3DLAB_FILLS(Name)                                                                                            \
    static void Name(const LocalTensor<T>& dst, uint32_t count, BN3DLAB_SITE) { Duplicate(dst, Name(), count, site); } \
    static_assert(true)
    BN3DLAB_FILLS(Max);
    BN3DLAB_FILLS(Lowest);
    BN3DLAB_FILLS(Min);
    BN3DLAB_FILLS(Infinity);
    BN3DLAB_FILLS(NegativeInfinity);
    BN3DLAB_FILLS(QuietNaN);
#undef BN3DLAB_FILLS

private:
    static constexpr T pick(float for_half, float for_brain, float for_float) {
        return T(std::is_same_v<T, half> ? for_half : std::is_same_v<T, bfloat16_t> ? for_brain : for_float);
    }
};

}  // namespace AscendC
