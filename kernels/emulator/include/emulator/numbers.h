// The 16-bit floating-point types. g++ 12 has no __bf16, and x86's bf16 conversion flushes subnormals.
#pragma once
#include <stdint.h>

#include <type_traits>

#include "abi.h"

namespace bn3dlab::emu {

template <class To, class From>
inline To bit_cast(const From& value) {
    static_assert(sizeof(To) == sizeof(From));
    To result;
    __builtin_memcpy(static_cast<void*>(&result), &value, sizeof result);
    return result;
}

// Rounds to odd, so that a second rounding to 16 bits gives what one rounding would.
inline float to_odd_float(double value) {
    const float near = static_cast<float>(value);
    if (static_cast<double>(near) == value || value != value) return near;
    return bit_cast<float>((bit_cast<uint32_t>(near) - (__builtin_fabs(near) > __builtin_fabs(value))) | 1u);
}

struct Half {
    static float widen(uint16_t bits) {
        const uint32_t rest = (bits & 0x7fffu) << 13, exponent = rest & 0x0f800000u;
        const uint32_t normal = rest + (exponent == 0x0f800000u ? 0x70000000u : 0x38000000u);
        const uint32_t small = bit_cast<uint32_t>(bit_cast<float>(rest + 0x38800000u) - 0x1p-14f);
        return bit_cast<float>((exponent ? normal : small) | (bits & 0x8000u) << 16);
    }
    static uint16_t narrow(float value) {
        const uint32_t bits = bit_cast<uint32_t>(value), rest = bits & 0x7fffffffu;
        // Adding 0.5 leaves a subnormal's rounded bits at the bottom of the mantissa.
        const uint32_t small = bit_cast<uint32_t>(bit_cast<float>(rest) + 0.5f) - 0x3f000000u;
        const uint32_t normal = (rest - 0x38000000u + 0xfffu + (rest >> 13 & 1)) >> 13;
        const uint32_t large = rest > 0x7f800000u ? 0x7e00u | (rest >> 13 & 0x3ffu) : 0x7c00u;
        return uint16_t((rest >= 0x47800000u ? large : rest < 0x38800000u ? small : normal) | (bits >> 16 & 0x8000u));
    }
};

struct Brain {
    static float widen(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }
    static uint16_t narrow(float value) {
        const uint32_t bits = bit_cast<uint32_t>(value);
        return uint16_t((bits & 0x7fffffffu) > 0x7f800000u ? bits >> 16 | 0x40
                                                           : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    }
};

template <class Format>
struct Float16 {
    uint16_t bits;

    Float16() = default;
    template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
    Float16(T value) : bits(Format::narrow(to_odd_float(static_cast<double>(value)))) {}
    operator float() const { return Format::widen(bits); }
    Float16 operator-() const { return -float(*this); }
    Float16& operator+=(Float16 other) { return *this = float(*this) + float(other); }
    Float16& operator-=(Float16 other) { return *this = float(*this) - float(other); }
    Float16& operator*=(Float16 other) { return *this = float(*this) * float(other); }
    Float16& operator/=(Float16 other) { return *this = float(*this) / float(other); }
};

// Two 16-bit operands give a 16-bit result. As templates, these leave mixed operands to float.
template <class F>
Float16<F> operator+(Float16<F> a, Float16<F> b) {
    return a += b;
}
template <class F>
Float16<F> operator-(Float16<F> a, Float16<F> b) {
    return a -= b;
}
template <class F>
Float16<F> operator*(Float16<F> a, Float16<F> b) {
    return a *= b;
}
template <class F>
Float16<F> operator/(Float16<F> a, Float16<F> b) {
    return a /= b;
}

template <class T>
constexpr Type type_of() {
    constexpr Type type = std::is_same_v<T, float>            ? Type::F32
                          : std::is_same_v<T, Float16<Half>>  ? Type::F16
                          : std::is_same_v<T, Float16<Brain>> ? Type::BF16
                          : std::is_same_v<T, int32_t>        ? Type::I32
                          : std::is_same_v<T, uint32_t>       ? Type::U32
                          : std::is_same_v<T, int16_t>        ? Type::I16
                          : std::is_same_v<T, uint16_t>       ? Type::U16
                          : std::is_same_v<T, int8_t>         ? Type::I8
                          : std::is_same_v<T, uint8_t>        ? Type::U8
                                                              : Type::None;
    static_assert(type != Type::None, "vector instructions on this element type are not emulated");
    return type;
}

template <class T>
inline auto bits_of(T value) {
    std::conditional_t<(sizeof(T) > 4), uint64_t, uint32_t> bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    return bits;
}

constexpr bool supports(Op op, Type type) {
#if defined(__NPU_ARCH__) && __NPU_ARCH__ == 2201
    if (size_of(type) == 1 || op == Op::Move) return size_of(type) > 1;
    if (op >= Op::And && op <= Op::ShiftRight) return !is_float(type) && (op > Op::Not || size_of(type) == 2);
    if (type == Type::I16 || type == Type::I32) return op <= Op::Min || (op == Op::Relu && type == Type::I32);
    if (type != Type::F16 && type != Type::F32) return false;
#endif
    if (op >= Op::And && op <= Op::ShiftRight) return op <= Op::Not || !is_float(type);
    if (op == Op::Div) return type != Type::BF16 && size_of(type) > 1;
    return (op < Op::Div && op != Op::LeakyRelu) || type == Type::F16 || type == Type::F32;
}

// Narrowing one integer type to another depends on a control bit that is not emulated.
constexpr bool converts(Type to, Type from) {
    if (is_float(to)) return to != from && from != Type::U32 && from != Type::U16;
    return is_float(from) ? to == Type::I32 : size_of(to) > size_of(from);
}

}  // namespace bn3dlab::emu

using half = bn3dlab::emu::Float16<bn3dlab::emu::Half>;
using bfloat16_t = bn3dlab::emu::Float16<bn3dlab::emu::Brain>;
