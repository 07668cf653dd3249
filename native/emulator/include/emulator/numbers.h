// The element types. g++ 12 has no __bf16, and x86's bf16 conversion flushes subnormals.
#pragma once
#include <stdint.h>

#include <type_traits>

#include "abi.h"

namespace bn3dlab::emu {

// A constant of a 16-bit type needs the compiler's own bit cast, which g++ has from version 11.
#if defined(__clang__) || __GNUC__ >= 11
#define BN3DLAB_CONSTEXPR constexpr
template <class To, class From>
constexpr To bit_cast(const From& value) {
    return __builtin_bit_cast(To, value);
}
#else
#define BN3DLAB_CONSTEXPR inline
template <class To, class From>
inline To bit_cast(const From& value) {
    static_assert(sizeof(To) == sizeof(From));
    To result;
    __builtin_memcpy(static_cast<void*>(&result), &value, sizeof result);
    return result;
}
#endif

// Rounds to odd, so that a second rounding to 16 bits gives what one rounding would.
BN3DLAB_CONSTEXPR float to_odd_float(double value) {
    const float near = static_cast<float>(value);
    if (static_cast<double>(near) == value || value != value) return near;
    return bit_cast<float>((bit_cast<uint32_t>(near) - (__builtin_fabs(near) > __builtin_fabs(value))) | 1u);
}

struct Fp16Format {
    static BN3DLAB_CONSTEXPR float widen(uint16_t bits) {
        const uint32_t rest = (bits & 0x7fffu) << 13, exponent = rest & 0x0f800000u;
        const uint32_t normal = rest + (exponent == 0x0f800000u ? 0x70000000u : 0x38000000u);
        const uint32_t small = bit_cast<uint32_t>(bit_cast<float>(rest + 0x38800000u) - 0x1p-14f);
        return bit_cast<float>((exponent ? normal : small) | (bits & 0x8000u) << 16);
    }
    static BN3DLAB_CONSTEXPR uint16_t narrow(float value) {
        const uint32_t bits = bit_cast<uint32_t>(value), rest = bits & 0x7fffffffu;
        // Adding 0.5 leaves a subnormal's rounded bits at the bottom of the mantissa.
        const uint32_t small = bit_cast<uint32_t>(bit_cast<float>(rest) + 0.5f) - 0x3f000000u;
        const uint32_t normal = (rest - 0x38000000u + 0xfffu + (rest >> 13 & 1)) >> 13;
        const uint32_t large = rest > 0x7f800000u ? 0x7e00u | (rest >> 13 & 0x3ffu) : 0x7c00u;
        return uint16_t((rest >= 0x47800000u ? large : rest < 0x38800000u ? small : normal) | (bits >> 16 & 0x8000u));
    }
};

struct Bf16Format {
    static BN3DLAB_CONSTEXPR float widen(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }
    static BN3DLAB_CONSTEXPR uint16_t narrow(float value) {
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
    constexpr Float16(T value) : bits(Format::narrow(to_odd_float(static_cast<double>(value)))) {}
    template <class Other, std::enable_if_t<!std::is_same_v<Other, Format>, int> = 0>
    constexpr explicit Float16(Float16<Other> value) : Float16(float(value)) {}
    constexpr operator float() const { return Format::widen(bits); }
    constexpr Float16 operator-() const { return -float(*this); }
    Float16& operator+=(Float16 other) { return *this = float(*this) + float(other); }
    Float16& operator-=(Float16 other) { return *this = float(*this) - float(other); }
    Float16& operator*=(Float16 other) { return *this = float(*this) * float(other); }
    Float16& operator/=(Float16 other) { return *this = float(*this) / float(other); }

    // Threads share memory through volatile pointers. As templates, these leave the type trivially copyable.
    template <class = void>
    Float16(const volatile Float16& other) : bits(other.bits) {}
    template <class = void>
    void operator=(Float16 other) volatile {
        bits = other.bits;
    }
    void operator+=(Float16 other) volatile { *this = Float16(*this) += other; }
    operator float() const volatile { return Format::widen(bits); }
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

// A type of 8 or 4 bits that only casts compute on. A tensor of a `packed` one counts halves of bytes.
template <Type type, bool packed = false>
struct Narrow {
    uint8_t storage;

    Narrow() = default;
    template <class T, std::enable_if_t<std::is_convertible_v<T, float>, int> = 0>
    constexpr Narrow(T value) : storage(type == Type::I4 ? int(value) & 15
                                        : value == 0     ? 0
                                                         : code(float(value))) {}
    explicit operator float() const {
        return bit_cast<float>(uint32_t(convert_scalar({Type::F32, type, Rounding::None}, storage)));
    }

private:
    static uint8_t code(float value) {
        return uint8_t(convert_scalar({type, Type::F32, Rounding::Even}, bit_cast<uint32_t>(value)));
    }
};

template <class T>
struct Complex {
    using EleType = T;
    T real, imag;

    constexpr Complex(T re = 0, T im = 0) : real(re), imag(im) {}
    template <class U, std::enable_if_t<std::is_convertible_v<U, float>, int> = 0>
    constexpr Complex(U re) : real(T(re)), imag(0) {}
    constexpr bool operator==(const Complex& other) const { return real == other.real && imag == other.imag; }
};

template <class T>
constexpr Type kOtherType = Type::None;
template <>
inline constexpr Type kOtherType<double> = Type::F64;
template <Type type, bool packed>
constexpr Type kOtherType<Narrow<type, packed>> = type;
template <class T>
constexpr Type kOtherType<Complex<T>> = sizeof(T) == 2 ? Type::C32 : Type::C64;

template <class T>
constexpr Type type_of() {
    constexpr Type type = std::is_integral_v<T> && sizeof(T) == 8  ? (std::is_signed_v<T> ? Type::I64 : Type::U64)
                          : std::is_same_v<T, bool>                ? Type::U8
                          : std::is_same_v<T, float>               ? Type::F32
                          : std::is_same_v<T, Float16<Fp16Format>> ? Type::F16
                          : std::is_same_v<T, Float16<Bf16Format>> ? Type::BF16
                          : std::is_same_v<T, int32_t>             ? Type::I32
                          : std::is_same_v<T, uint32_t>            ? Type::U32
                          : std::is_same_v<T, int16_t>             ? Type::I16
                          : std::is_same_v<T, uint16_t>            ? Type::U16
                          : std::is_same_v<T, int8_t>              ? Type::I8
                          : std::is_same_v<T, uint8_t>             ? Type::U8
                                                                   : kOtherType<T>;
    static_assert(type != Type::None, "vector instructions on this element type are not emulated");
    return type;
}

template <Type type>
constexpr Type ordered() {
    static_assert(type < Type::C32, "this instruction takes only real numbers that have arithmetic");
    return type;
}

template <int size>
using Unsigned =
    std::conditional_t<size == 1, uint8_t,
                       std::conditional_t<size == 2, uint16_t, std::conditional_t<size == 4, uint32_t, uint64_t>>>;

template <class T>
inline auto bits_of(T value) {
    std::conditional_t<(sizeof(T) > 4), uint64_t, uint32_t> bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    return bits;
}

constexpr bool supports(Op op, Type type) {
#if defined(__NPU_ARCH__) && __NPU_ARCH__ == 2201
    if (size_of(type) == 1 || size_of(type) == 8 || is_complex(type)) return false;
    if (op == Op::Move) return true;
    if (op >= Op::And && op <= Op::ShiftRight) return op <= Op::Not || !is_float(type);
    if (type == Type::I16 || type == Type::I32) return op <= Op::Min || (op == Op::Relu && type == Type::I32);
    if (type != Type::F16 && type != Type::F32) return false;
#endif
    if (is_complex(type)) return op <= Op::Mul || op == Op::Div;
    if (type >= Type::F64) return op == Op::Move || (op >= Op::And && op <= Op::Not);
    if (op >= Op::And && op <= Op::ShiftRight) return op <= Op::Not || !is_float(type);
    if (op == Op::Div) return type != Type::BF16 && size_of(type) > 1;
    return (op < Op::Div && op != Op::LeakyRelu) || type == Type::F16 || type == Type::F32;
}

// The types that Cast takes each type to, as the vendor's table lists them.
constexpr bool converts(Type to, Type from) {
    const auto among = [to](auto... types) { return ((to == types) || ...); };
#if defined(__NPU_ARCH__) && __NPU_ARCH__ == 2201
    constexpr bool later = false;
#else
    constexpr bool later = true;
#endif
    switch (from) {
        case Type::U8: return among(Type::F16) || (later && among(Type::U16, Type::U32));
        case Type::I8: return among(Type::F16) || (later && among(Type::I16, Type::I32));
        case Type::U16: return later && among(Type::U8, Type::U32);
        case Type::I16:
            return among(Type::F16, Type::F32) || (later && among(Type::I4, Type::U8, Type::I32, Type::U32));
        case Type::F16:
            return among(Type::I4, Type::U8, Type::I8, Type::I16, Type::I32, Type::F32) ||
                   (later && among(Type::BF16, Type::HiF8));
        case Type::BF16:
            return among(Type::I32, Type::F32) || (later && among(Type::F16, Type::E2M1, Type::E1M2, Type::E8M0));
        case Type::U32: return later && among(Type::U8, Type::U16, Type::I16);
        case Type::I32:
            return among(Type::I16, Type::F16, Type::F32, Type::I64) || (later && among(Type::U8, Type::U16));
        case Type::F32:
            return among(Type::I16, Type::F16, Type::BF16, Type::I32, Type::F32, Type::I64) ||
                   (later && among(Type::E4M3, Type::E5M2, Type::HiF8));
        case Type::I64: return among(Type::I32, Type::F32) || (later && among(Type::F64));
        case Type::F64: return later && among(Type::BF16, Type::F32, Type::I32, Type::I64);
        case Type::I4: return among(Type::F16) || (later && among(Type::I16, Type::BF16));
        case Type::E2M1:
        case Type::E1M2:
        case Type::E8M0: return later && among(Type::BF16);
        case Type::E4M3:
        case Type::E5M2: return later && among(Type::F32);
        case Type::HiF8: return later && among(Type::F16, Type::F32);
        default: return false;
    }
}

constexpr bool rounds_to_minifloat(Type to, Rounding rounding) {
    if (to == Type::HiF8) return rounding == Rounding::Away || rounding == Rounding::Hybrid;
    if (is_nibble(to)) return rounding >= Rounding::Even && rounding <= Rounding::Zero;
    return to == Type::E8M0 || rounding == Rounding::Even;
}

template <class T>
constexpr bool kIsPacked = false;
template <Type type>
constexpr bool kIsPacked<Narrow<type, true>> = true;

template <class T>
constexpr int64_t bytes_of(int64_t count) {
    return kIsPacked<T> ? count / 2 : count * int64_t{sizeof(T)};
}
template <class T>
constexpr int64_t count_of(int64_t bytes) {
    return kIsPacked<T> ? bytes * 2 : bytes / int64_t{sizeof(T)};
}

}  // namespace bn3dlab::emu

using half = bn3dlab::emu::Float16<bn3dlab::emu::Fp16Format>;
using bfloat16_t = bn3dlab::emu::Float16<bn3dlab::emu::Bf16Format>;
using float16_t = half;
using float32_t = float;
using float_t = float;
using hifloat8_t = bn3dlab::emu::Narrow<bn3dlab::emu::Type::HiF8>;
using fp8_e4m3fn_t = bn3dlab::emu::Narrow<bn3dlab::emu::Type::E4M3>;
using fp8_e5m2_t = bn3dlab::emu::Narrow<bn3dlab::emu::Type::E5M2>;
using fp8_e8m0_t = bn3dlab::emu::Narrow<bn3dlab::emu::Type::E8M0>;
using fp4x2_e2m1_t = bn3dlab::emu::Narrow<bn3dlab::emu::Type::E2M1, true>;
using fp4x2_e1m2_t = bn3dlab::emu::Narrow<bn3dlab::emu::Type::E1M2, true>;
using int4x2_t = bn3dlab::emu::Narrow<bn3dlab::emu::Type::I4>;
using int4b_t = bn3dlab::emu::Narrow<bn3dlab::emu::Type::I4, true>;
using float8_e4m3_t = fp8_e4m3fn_t;
using float8_e5m2_t = fp8_e5m2_t;
using float8_e8m0_t = fp8_e8m0_t;
using float4_e2m1x2_t = fp4x2_e2m1_t;
using float4_e1m2x2_t = fp4x2_e1m2_t;

namespace AscendC {
using ::fp8_e8m0_t;
using ::int4b_t;
using bn3dlab::emu::Complex;
}  // namespace AscendC

#if __NPU_ARCH__ != 2201  // kernels for the 910B declare their own
using complex32 = AscendC::Complex<half>;
using complex64 = AscendC::Complex<float>;
#endif
