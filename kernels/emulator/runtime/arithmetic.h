// The values of vector instructions, on one register's worth of bytes.
#pragma once
#include <algorithm>
#include <cmath>

#include "../include/emulator/numbers.h"
#include "bits.h"

namespace bn3dlab::emu {

inline int lanes_of(Type type) { return kVector / size_of(type); }

template <class Stored, class Wide, class F>
inline void unpack_as(Wide* __restrict out, const uint8_t* __restrict bytes, F convert) {
    for (size_t i = 0; i < kVector / sizeof(Stored); ++i) {
        Stored value;
        memcpy(&value, bytes + i * sizeof value, sizeof value);
        out[i] = convert(value);
    }
}

template <class Stored, class Wide, class F>
inline void pack_as(uint8_t* __restrict bytes, const Wide* __restrict in, F convert) {
    for (size_t i = 0; i < kVector / sizeof(Stored); ++i) {
        const Stored value = static_cast<Stored>(convert(in[i]));
        memcpy(bytes + i * sizeof value, &value, sizeof value);
    }
}

// Floats are computed in fp32, which has over twice the bits of the 16-bit types, so that rounding twice is harmless.
// Integers are computed in 64 bits and wrap when they are packed.
inline void unpack(float* out, const uint8_t* bytes, Type type) {
    if (type == Type::F32) memcpy(out, bytes, kVector);
    if (type == Type::F16) unpack_as<uint16_t>(out, bytes, [](uint16_t bits) { return Half::widen(bits); });
    if (type == Type::BF16) unpack_as<uint16_t>(out, bytes, [](uint16_t bits) { return Brain::widen(bits); });
}

inline void unpack(int64_t* out, const uint8_t* bytes, Type type) {
    const auto same = [](auto value) { return value; };
    switch (type) {
        case Type::U8: return unpack_as<uint8_t>(out, bytes, same);
        case Type::I8: return unpack_as<int8_t>(out, bytes, same);
        case Type::U16: return unpack_as<uint16_t>(out, bytes, same);
        case Type::I16: return unpack_as<int16_t>(out, bytes, same);
        case Type::U32: return unpack_as<uint32_t>(out, bytes, same);
        default: return unpack_as<int32_t>(out, bytes, same);
    }
}

// Saturation turns Inf into the largest finite value, and NaN into zero. fp32 never saturates.
inline void pack(uint8_t* bytes, const float* in, Type type, bool saturate) {
    if (type == Type::F32) memcpy(bytes, in, kVector);
    if (type == Type::F16) pack_as<uint16_t>(bytes, in, [](float value) { return Half::narrow(value); });
    if (type == Type::BF16) pack_as<uint16_t>(bytes, in, [](float value) { return Brain::narrow(value); });
    if (type == Type::F32 || !saturate) return;
    const uint16_t infinity = type == Type::F16 ? 0x7c00 : 0x7f80;
    uint16_t halves[kVector / 2];
    memcpy(halves, bytes, kVector);
    pack_as<uint16_t>(bytes, halves, [&](uint16_t bits) {
        return (bits & 0x7fff) > infinity ? 0 : bits - ((bits & 0x7fff) == infinity);
    });
}

inline void pack(uint8_t* bytes, const int64_t* in, Type type, bool) {
    const auto same = [](int64_t value) { return value; };
    if (size_of(type) == 1) pack_as<uint8_t>(bytes, in, same);
    if (size_of(type) == 2) pack_as<uint16_t>(bytes, in, same);
    if (size_of(type) == 4) pack_as<uint32_t>(bytes, in, same);
}

inline void splat(Register& into, uint32_t scalar, int size) {
    const uint32_t word = size == 4 ? scalar : size == 2 ? (scalar & 0xffff) * 0x10001u : (scalar & 0xff) * 0x1010101u;
    for (int at = 0; at < kVector; at += 4) memcpy(into.bytes + at, &word, 4);
    into.undefined = kNone;
}

// NaN wins, and +0 is above -0.
inline float larger(float a, float b) {
    return a == b ? bit_cast<float>(bit_cast<uint32_t>(a) & bit_cast<uint32_t>(b)) : a > b || a != a ? a : b;
}
inline float smaller(float a, float b) { return -larger(-a, -b); }

inline float fused(float a, float b, float c, Type type) {
    return type == Type::F32 ? std::fma(a, b, c) : to_odd_float(double{a} * b + c);
}

#define LANES(expression)                            \
    for (int i = 0; i < n; ++i) d[i] = (expression); \
    break

inline void evaluate(const Operation& operation, float* __restrict d, float* __restrict a, float* __restrict b) {
    const Type type = operation.type;
    const int n = type == Type::F32 ? kVector / 4 : kVector / 2;
    const float least = type == Type::F16 ? 0x1p-14f : 0x1p-126f;
    const auto flush = [&](float* values) {
        if (operation.op < Op::Div || operation.subnormals) return;
        for (int i = 0; i < n; ++i)
            values[i] = std::fabs(values[i]) < least ? std::copysign(0.0f, values[i]) : values[i];
    };
    flush(a);
    flush(b);
    switch (operation.op) {
        case Op::Add: LANES(a[i] + b[i]);
        case Op::Sub: LANES(a[i] - b[i]);
        case Op::Mul: LANES(a[i] * b[i]);
        case Op::Div: LANES(a[i] / b[i]);
        case Op::Max: LANES(larger(a[i], b[i]));
        case Op::Min: LANES(smaller(a[i], b[i]));
        case Op::Abs: LANES(std::fabs(a[i]));
        case Op::Neg: LANES(-a[i]);
        case Op::Relu: LANES(larger(a[i], 0));
        case Op::LeakyRelu: LANES(a[i] > 0 ? a[i] : a[i] * b[i]);
        case Op::MulAddDst: LANES(fused(a[i], b[i], d[i], type));
        case Op::MulDstAdd: LANES(fused(d[i], a[i], b[i], type));
        case Op::Sqrt: LANES(std::sqrt(a[i]));
        case Op::Rsqrt: LANES(float(1 / std::sqrt(double{a[i]})));
        case Op::Reciprocal: LANES(1 / a[i]);
        case Op::Exp: LANES(float(std::exp(double{a[i]})));
        case Op::Ln: LANES(float(std::log(double{a[i]})));
        default: abort();  // supports() keeps these from compiling
    }
    flush(d);
}

inline void evaluate(const Operation& operation, int64_t* __restrict d, int64_t* __restrict a, int64_t* __restrict b) {
    const int n = lanes_of(operation.type);
    switch (operation.op) {
        case Op::Add: LANES(a[i] + b[i]);
        case Op::Sub: LANES(a[i] - b[i]);
        case Op::Mul: LANES(a[i] * b[i]);
        case Op::Div: LANES(b[i] ? int64_t(double(a[i]) / double(b[i])) : -1);  // exact for 32-bit operands
        case Op::Max: LANES(std::max(a[i], b[i]));
        case Op::Min: LANES(std::min(a[i], b[i]));
        case Op::Abs: LANES(std::abs(a[i]));
        case Op::Neg: LANES(-a[i]);
        case Op::Relu: LANES(std::max<int64_t>(a[i], 0));
        case Op::MulAddDst: LANES(a[i] * b[i] + d[i]);
        case Op::MulDstAdd: LANES(d[i] * a[i] + b[i]);
        case Op::ShiftLeft: LANES(int64_t(uint64_t(a[i]) << std::min<uint64_t>(b[i], 63)));
        case Op::ShiftRight: LANES(a[i] >> std::min<uint64_t>(b[i], 63));
        default: abort();
    }
}

inline void evaluate_bits(Op op, uint8_t* __restrict d, const uint8_t* a, const uint8_t* b) {
    constexpr int n = kVector;
    switch (op) {
        case Op::And: LANES(a[i] & b[i]);
        case Op::Or: LANES(a[i] | b[i]);
        case Op::Xor: LANES(a[i] ^ b[i]);
        case Op::Not: LANES(uint8_t(~a[i]));
        default: memcpy(d, a, kVector);
    }
}

inline bool reads_target(Op op) { return op == Op::MulAddDst || op == Op::MulDstAdd; }

template <class Wide>
inline void evaluate_as(const Operation& operation, Register& out, const Register& old, const Register& a,
                        const Register& b, bool saturate) {
    Wide d[kVector], x[kVector], y[kVector];
    unpack(x, a.bytes, operation.type);
    unpack(y, b.bytes, operation.type);
    if (reads_target(operation.op)) unpack(d, old.bytes, operation.type);
    evaluate(operation, d, x, y);
    pack(out.bytes, d, operation.type, saturate);
}

// All lanes. `out` is none of the operands.
inline void apply(const Operation& operation, Register& out, const Register& old, const Register& a, const Register& b,
                  bool saturate) {
    const Op op = operation.op;
    if (op == Op::Move || (op >= Op::And && op <= Op::Not)) {
        evaluate_bits(op, out.bytes, a.bytes, b.bytes);
    } else if (is_float(operation.type)) {
        // Instructions that only choose or change a sign cannot overflow.
        const bool passes_on = op == Op::Max || op == Op::Min || op == Op::Abs || op == Op::Neg || op == Op::Relu;
        evaluate_as<float>(operation, out, old, a, b, saturate && !passes_on);
    } else {
        evaluate_as<int64_t>(operation, out, old, a, b, saturate);
    }
    out.undefined =
        touched(a.undefined | b.undefined | (reads_target(op) ? old.undefined : kNone), size_of(operation.type));
}

// Sets the lowest bit of each element for which the relation holds.
template <class Wide>
inline Bits relate_as(Relation relation, Type type, const Register& left, const Register& right) {
    Wide a[kVector], b[kVector];
    uint8_t d[kVector];
    unpack(a, left.bytes, type);
    unpack(b, right.bytes, type);
    const int n = lanes_of(type), size = size_of(type);
    switch (relation) {
        case Relation::LT: LANES(a[i] < b[i]);
        case Relation::GT: LANES(a[i] > b[i]);
        case Relation::EQ: LANES(a[i] == b[i]);
        case Relation::LE: LANES(a[i] <= b[i]);
        case Relation::GE: LANES(a[i] >= b[i]);
        default: LANES(a[i] != b[i]);
    }
    return each_word([&](int word) {
        uint64_t bits = 0;
        for (int i = 0; i < n / 4; ++i) bits |= uint64_t{d[word * (n / 4) + i]} << i * size;
        return bits;
    });
}
#undef LANES

inline Bits relate(Relation relation, Type type, const Register& a, const Register& b) {
    return is_float(type) ? relate_as<float>(relation, type, a, b) : relate_as<int64_t>(relation, type, a, b);
}

// Lane i of `out` takes lane source(i) of `in`, or zero if that is negative. They are different registers.
template <class Lane, class F>
inline void shuffle_as(Register& out, const Register& in, F source) {
    constexpr int size = sizeof(Lane);
    for (int i = 0; i < kVector / size; ++i) {
        Lane value = 0;
        if (source(i) >= 0) memcpy(&value, in.bytes + source(i) * size, size);
        memcpy(out.bytes + i * size, &value, size);
    }
    out.undefined = kNone;
    if (!any(in.undefined)) return;
    const Bits lost = touched(in.undefined, size);
    for (int i = 0; i < kVector / size; ++i)
        set(out.undefined, i * size, source(i) >= 0 && test(lost, source(i) * size));
    out.undefined = enabled(out.undefined, size);
}

template <class F>
inline void shuffle(Register& out, const Register& in, int size, F source) {
    if (size == 1) shuffle_as<uint8_t>(out, in, source);
    if (size == 2) shuffle_as<uint16_t>(out, in, source);
    if (size == 4) shuffle_as<uint32_t>(out, in, source);
}

// Element i goes to lane i * ratio + part, with zeros between. thin() is the reverse.
inline void stretch(Register& out, const Register& in, int size, int ratio, int part) {
    if (size == 2 && ratio == 2 && part == 0 && !any(in.undefined)) {
        uint32_t lanes[kVector / 2];
        unpack_as<uint16_t>(lanes, in.bytes, [](uint16_t bits) { return bits; });
        memcpy(out.bytes, lanes, kVector);
        out.undefined = kNone;
        return;
    }
    shuffle(out, in, size, [=](int i) { return (i & (ratio - 1)) == part ? i >> ratio / 2 : -1; });
}

inline void thin(Register& out, const Register& in, int size, int ratio, int part) {
    if (size == 2 && ratio == 2 && part == 0 && !any(in.undefined)) {
        uint16_t halves[kVector / 4];
        unpack_as<uint32_t>(halves, in.bytes, [](uint32_t bits) { return uint16_t(bits); });
        memcpy(out.bytes, halves, kVector / 2);
        memset(out.bytes + kVector / 2, 0, kVector / 2);
        out.undefined = kNone;
        return;
    }
    shuffle(out, in, size, [=](int i) { return i * ratio * size < kVector ? i * ratio + part : -1; });
}

inline double round_whole(double value, Rounding rounding) {
    switch (rounding) {
        case Rounding::Floor: return std::floor(value);
        case Rounding::Ceil: return std::ceil(value);
        case Rounding::Away: return std::round(value);
        case Rounding::Zero: return std::trunc(value);
        case Rounding::Odd:
            return std::trunc(value) == value ? value : std::copysign(2 * std::floor(std::fabs(value) / 2) + 1, value);
        default: return std::nearbyint(value);
    }
}

inline float round_to(Type type, double value, Rounding rounding) {
    if (!std::isfinite(value) || value == 0) return float(value);
    const int bits = type == Type::F32 ? 23 : type == Type::F16 ? 10 : 7, top = type == Type::F16 ? 15 : 127;
    const int unit = std::max(std::ilogb(value), 1 - top) - bits;
    const double result = std::ldexp(round_whole(std::ldexp(value, -unit), rounding), unit);
    const double largest = std::ldexp(2 - std::ldexp(1.0, -bits), top);
    if (std::fabs(result) <= largest) return float(result);
    const bool inwards = rounding == Rounding::Zero || rounding == Rounding::Odd ||
                         rounding == (value > 0 ? Rounding::Floor : Rounding::Ceil);
    return float(std::copysign(inwards ? largest : INFINITY, value));
}

// Converts as many leading elements as the wider type has lanes. Undefined bytes are the caller's to carry over.
inline void convert(const Conversion& how, uint8_t* out, const uint8_t* in, bool saturate) {
    const int n = std::min(lanes_of(how.to), lanes_of(how.from));
    float reals[kVector / 2] = {};
    if (is_float(how.from)) unpack(reals, in, how.from);
    if (is_float(how.from) && is_float(how.to) && how.rounding <= Rounding::Even)
        return pack(out, reals, how.to, saturate);
    int64_t wholes[kVector] = {};
    if (!is_float(how.from)) unpack(wholes, in, how.from);
    for (int i = 0; i < n; ++i) {
        const double value = is_float(how.from) ? double{reals[i]} : double(wholes[i]);
        if (is_float(how.to)) {
            reals[i] = round_to(how.to, value, how.rounding);
        } else if (is_float(how.from)) {
            wholes[i] = value != value
                            ? 0
                            : int64_t(std::clamp<double>(round_whole(value, how.rounding), INT32_MIN, INT32_MAX));
        }
    }
    is_float(how.to) ? pack(out, reals, how.to, saturate) : pack(out, wholes, how.to, saturate);
}

inline uint32_t identity(Op op, Type type) {
    if (op == Op::Add) return 0;
    const bool max = op == Op::Max;
    if (type == Type::F32) return max ? 0xff800000u : 0x7f800000u;
    if (type == Type::F16) return max ? 0xfc00u : 0x7c00u;
    return type == Type::I32 ? 0x7fffffffu + max : max ? 0 : ~0u;
}

// Folds neighbours pairwise into lane 0, as the chip's adder tree does. The other lanes are zero.
inline Register fold(Op op, Type type, const Register& in, const Bits& active, bool saturate) {
    const int size = size_of(type);
    Register level, even, odd, result;
    splat(level, identity(op, type), size);
    blend(level.bytes, in.bytes, active);
    for (int width = lanes_of(type); width > 1; width /= 2) {
        thin(even, level, size, 2, 0);
        thin(odd, level, size, 2, 1);
        apply({op, type}, level, even, even, odd, saturate);
    }
    memcpy(result.bytes, level.bytes, size);
    result.undefined = any(in.undefined & active) ? leading(size) : kNone;
    return result;
}

}  // namespace bn3dlab::emu
