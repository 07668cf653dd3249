// The codes of the floats of 8 and 4 bits. A 4-bit code is the low half of a byte.
#pragma once
#include "../include/emulator/numbers.h"

namespace bn3dlab::emu {

inline double round_whole(double value, Rounding rounding) {
    switch (rounding) {
        case Rounding::Floor: return __builtin_floor(value);
        case Rounding::Ceil: return __builtin_ceil(value);
        case Rounding::Away: return __builtin_round(value);
        case Rounding::Zero: return __builtin_trunc(value);
        case Rounding::Odd:
            return __builtin_trunc(value) == value
                       ? value
                       : __builtin_copysign(2 * __builtin_floor(__builtin_fabs(value) / 2) + 1, value);
        default: return __builtin_nearbyint(value);
    }
}

inline float power_of_two(int exponent) { return bit_cast<float>(uint32_t(exponent + 127) << 23); }
inline int exponent_of(float value) { return int(bit_cast<uint32_t>(value) >> 23 & 0xff) - 127; }

// A format that is laid out as IEEE's are, so that its codes rise with its values.
struct Minifloat {
    int sign, mantissa_bits, least_exponent;
    int largest, overflow, nan;  // codes. A 4-bit float has no Inf or NaN, and e4m3fn no Inf.

    float widen(int code) const {
        const int rest = code & (sign - 1), field = rest >> mantissa_bits, scale = field ? field - 1 : 0;
        float size = float(rest - (scale << mantissa_bits)) * power_of_two(scale + least_exponent - mantissa_bits);
        if (rest > largest) size = rest == overflow && rest != nan ? __builtin_inff() : __builtin_nanf("");
        return code & sign ? -size : size;
    }

    int narrow(float value, Rounding rounding, bool saturate, bool keep_nan) const {
        if (value != value) return saturate && !keep_nan ? 0 : nan;
        const int exponent = exponent_of(value) > least_exponent ? exponent_of(value) : least_exponent;
        int code = largest + 1;
        if (exponent < 32) {
            const double steps = round_whole(double{value} * power_of_two(mantissa_bits - exponent), rounding);
            code = ((exponent - least_exponent) << mantissa_bits) + int(__builtin_fabs(steps));
        }
        return (code <= largest ? code : saturate ? largest : overflow) | (__builtin_signbit(value) ? sign : 0);
    }
};

constexpr Minifloat minifloat(Type type) {
    switch (type) {
        case Type::E4M3: return {0x80, 3, -6, 0x7e, 0x7f, 0x7f};
        case Type::E5M2: return {0x80, 2, -14, 0x7b, 0x7c, 0x7f};
        case Type::E2M1: return {8, 1, 0, 7, 7, 0};
        default: return {8, 2, 0, 7, 7, 0};
    }
}

// HiFloat8 tapers. A prefix tells the width of the exponent, which is a sign and a size without its leading one,
// and the mantissa has what is left. Codes 1 to 7 are the powers of two from 2^-22.
struct Hifloat8 {
    static constexpr int kNan = 0x80, kInfinity = 0x6f, kLargest = 0x6e, kLeastNormal = -15;
    static constexpr int kPrefixes[] = {0x08, 0x10, 0x20, 0x40, 0x60}, kMantissaBits[] = {3, 3, 3, 2, 1};  // by width

    static int width_of(int exponent) { return exponent ? 32 - __builtin_clz(__builtin_abs(exponent)) : 0; }

    static float widen(int code) {
        const int rest = code & 0x7f;
        if (code == kNan) return __builtin_nanf("");
        float size = rest == kInfinity ? __builtin_inff() : rest ? power_of_two((rest & 7) - 23) : 0;
        if (rest >= kPrefixes[0] && rest != kInfinity) {
            int width = 4;
            while (rest < kPrefixes[width]) --width;
            const int bits = kMantissaBits[width], field = (rest - kPrefixes[width]) >> bits, top = 1 << width >> 1;
            const int exponent = field & top ? -field : field | top;
            size = float((rest & ((1 << bits) - 1)) | 1 << bits) * power_of_two(exponent - bits);
        }
        return code & 0x80 ? -size : size;
    }

    // Ties go away from zero. Far from 1, the hybrid mode takes the source's own lowest bits as a random threshold.
    static int narrow(float value, bool hybrid, bool from_half, bool saturate) {
        if (value != value) return saturate ? 0 : kNan;
        const int sign = __builtin_signbit(value) ? 0x80 : 0, overflow = (saturate ? kLargest : kInfinity) | sign;
        int exponent = exponent_of(value);
        if (exponent < -23) return 0;
        if (exponent > 15) return overflow;
        const int kept = exponent >= kLeastNormal ? kMantissaBits[width_of(exponent)] : exponent > -23 ? 0 : -1;
        const uint32_t significand = (bit_cast<uint32_t>(value) & 0x7fffff) | 0x800000;
        const uint32_t dropped = significand << (9 + kept);  // from the top bit down
        bool up = dropped >> 31;
        if (hybrid && __builtin_abs(exponent) > 3) {
            const uint32_t last = Fp16Format::narrow(value) & 1;
            up = from_half ? dropped >> 30 >= (last << 1 | 1) : dropped >> 18 >= (significand & 0x3fff);
        }
        const float size = float((significand >> (23 - kept)) + up) * power_of_two(exponent - kept);
        if (size == 0) return 0;
        if (size > 0x1p15f) return overflow;
        exponent = exponent_of(size);
        if (exponent < kLeastNormal) return (exponent + 23) | sign;
        const int width = width_of(exponent), bits = kMantissaBits[width];
        const int field = exponent < 0 ? -exponent : exponent - (1 << width >> 1);
        return kPrefixes[width] | field << bits | int(bit_cast<uint32_t>(size) & 0x7fffff) >> (23 - bits) | sign;
    }
};

// e8m0 is the exponent field of a bfloat16_t. The vendor's header shifts it there and back, so code 0 widens to zero.
inline float widen_minifloat(Type type, int code) {
    if (type == Type::E8M0) return code == 0xff ? __builtin_nanf("") : power_of_two(code - 127);
    return type == Type::HiF8 ? Hifloat8::widen(code) : minifloat(type).widen(code);
}

inline int narrow_minifloat(const Conversion& how, float value, bool saturate) {
    if (how.to == Type::E8M0) return exponent_of(value) + 127;
    if (how.to != Type::HiF8) return minifloat(how.to).narrow(value, how.rounding, saturate, how.keep_nan);
    return Hifloat8::narrow(value, how.rounding == Rounding::Hybrid, how.from == Type::F16, saturate);
}

}  // namespace bn3dlab::emu
