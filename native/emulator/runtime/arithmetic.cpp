// The values of vector instructions. The loops over lanes are written to be vectorised.
#include "arithmetic.h"

#include <stdlib.h>

#include "memory.h"
#include "minifloats.h"

namespace bn3dlab::emu {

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

Register::Register() : undefined(kAll) {
    alignas(64) static const uint8_t zeros[kVector] = {};
    copy_vector(bytes, zeros);
}

// Floats are computed in fp32, which has over twice the bits of the 16-bit types, so that rounding twice is harmless.
// Integers are computed in 64 bits and wrap when they are packed.
__attribute__((noinline)) static void unpack(float* out, const uint8_t* bytes, Type type) {
    if (type == Type::F32) copy_vector(out, bytes);
    if (type == Type::F16) unpack_as<uint16_t>(out, bytes, [](uint16_t bits) { return Fp16Format::widen(bits); });
    if (type == Type::BF16) unpack_as<uint16_t>(out, bytes, [](uint16_t bits) { return Bf16Format::widen(bits); });
}

__attribute__((noinline)) static void unpack(int64_t* out, const uint8_t* bytes, Type type) {
    const auto same = [](auto value) { return value; };
    switch (type) {
        case Type::U8: return unpack_as<uint8_t>(out, bytes, same);
        case Type::I8: return unpack_as<int8_t>(out, bytes, same);
        case Type::U16: return unpack_as<uint16_t>(out, bytes, same);
        case Type::I16: return unpack_as<int16_t>(out, bytes, same);
        case Type::U32: return unpack_as<uint32_t>(out, bytes, same);
        case Type::I32: return unpack_as<int32_t>(out, bytes, same);
        default: memcpy(out, bytes, kVector);
    }
}

// Saturation turns Inf into the largest finite value, and NaN into zero. fp32 never saturates.
inline uint32_t saturated(uint32_t bits, uint32_t infinity) {
    return (bits & 0x7fff) > infinity ? 0 : bits - ((bits & 0x7fff) == infinity);
}

__attribute__((noinline)) static void pack(uint8_t* bytes, const float* in, Type type, bool saturate) {
    if (type == Type::F32) copy_vector(bytes, in);
    if (type == Type::F16) pack_as<uint16_t>(bytes, in, [](float value) { return Fp16Format::narrow(value); });
    if (type == Type::BF16) pack_as<uint16_t>(bytes, in, [](float value) { return Bf16Format::narrow(value); });
    if (type == Type::F32 || !saturate) return;
    const uint16_t infinity = type == Type::F16 ? 0x7c00 : 0x7f80;
    each_lane<uint16_t>(bytes, [=](size_t i) { return saturated(lane_at<uint16_t>(bytes, i), infinity); });
}

__attribute__((noinline)) static void pack(uint8_t* bytes, const int64_t* in, Type type, bool) {
    const auto same = [](int64_t value) { return value; };
    if (size_of(type) == 1) pack_as<uint8_t>(bytes, in, same);
    if (size_of(type) == 2) pack_as<uint16_t>(bytes, in, same);
    if (size_of(type) == 4) pack_as<uint32_t>(bytes, in, same);
    if (size_of(type) == 8) memcpy(bytes, in, kVector);
}

void splat(Register& into, uint64_t scalar, int size) {
    const uint64_t ones = size == 8 ? 1 : size == 4 ? 0x100000001 : size == 2 ? 0x1000100010001 : 0x101010101010101;
    const uint64_t word = (scalar & ~0ull >> (64 - 8 * size)) * ones;
    for (int at = 0; at < kVector; at += 8) memcpy(into.bytes + at, &word, 8);
    into.undefined = kNone;
}

void splat_block(uint8_t* out, const uint8_t* block) {
    const Bits words = lane_at<Bits>(block, 0);
    for (int at = 0; at < kVector; at += kBlock) memcpy(out + at, &words, kBlock);
}

void count_lanes(Register& into, Type type, int64_t first, int step) {
    float reals[kVector];
    int64_t wholes[kVector];
    for (int i = 0; i < lanes_of(type); ++i) reals[i] = float(wholes[i] = first + i * step);
    is_float(type) ? pack(into.bytes, reals, type, false) : pack(into.bytes, wholes, type, false);
    into.undefined = kNone;
}

// NaN wins, and +0 is above -0.
inline float larger(float a, float b) {
    return a == b ? bit_cast<float>(bit_cast<uint32_t>(a) & bit_cast<uint32_t>(b)) : a > b || a != a ? a : b;
}
inline float smaller(float a, float b) { return -larger(-a, -b); }

inline float flushed(float value, float least = 0x1p-126f) {
    return __builtin_fabsf(value) < least ? __builtin_copysignf(0.0f, value) : value;
}

inline float fused(float a, float b, float c, Type type) {
    return type == Type::F32 ? __builtin_fmaf(a, b, c) : to_odd_float(double{a} * b + c);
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
        for (int i = 0; i < n; ++i) values[i] = flushed(values[i], least);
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
        case Op::Abs: LANES(__builtin_fabsf(a[i]));
        case Op::Neg: LANES(-a[i]);
        case Op::Relu: LANES(larger(a[i], 0));
        case Op::LeakyRelu: LANES(a[i] > 0 ? a[i] : a[i] * b[i]);
        case Op::MulAddDst: LANES(fused(a[i], b[i], d[i], type));
        case Op::MulDstAdd: LANES(fused(d[i], a[i], b[i], type));
        case Op::Sqrt: LANES(__builtin_sqrtf(a[i]));
        case Op::Rsqrt: LANES(float(1 / __builtin_sqrt(double{a[i]})));
        case Op::Reciprocal: LANES(1 / a[i]);
        case Op::Exp: LANES(float(__builtin_exp(double{a[i]})));
        case Op::Ln: LANES(float(__builtin_log(double{a[i]})));
        case Op::Log2: LANES(float(__builtin_log2(double{a[i]})));
        case Op::Log10: LANES(float(__builtin_log10(double{a[i]})));
        default: abort();  // supports() keeps these from compiling
    }
    flush(d);
}

// What flips the order of unsigned 64-bit lanes into that of signed ones.
inline int64_t bias_of(Type type) { return type == Type::U64 ? INT64_MIN : 0; }

inline int64_t quotient(int64_t a, int64_t b, Type type) {
    if (!b) return -1;
    if (size_of(type) < 8) return int64_t(double(a) / double(b));  // exact, and faster
    return type == Type::U64 ? int64_t(uint64_t(a) / uint64_t(b)) : b == -1 ? -a : a / b;
}

inline int64_t shifted_right(int64_t a, uint64_t by, Type type) {
    return type != Type::U64 ? a >> std::min<uint64_t>(by, 63) : by < 64 ? int64_t(uint64_t(a) >> by) : 0;
}

inline void evaluate(const Operation& operation, int64_t* __restrict d, int64_t* __restrict a, int64_t* __restrict b) {
    const Type type = operation.type;
    const int n = lanes_of(type);
    const int64_t bias = bias_of(type);
    switch (operation.op) {
        case Op::Add: LANES(a[i] + b[i]);
        case Op::Sub: LANES(a[i] - b[i]);
        case Op::Mul: LANES(a[i] * b[i]);
        case Op::MulHigh: LANES(int64_t(uint64_t(a[i] * b[i]) >> 32));
        case Op::Div: LANES(quotient(a[i], b[i], type));
        case Op::Max: LANES(std::max(a[i] ^ bias, b[i] ^ bias) ^ bias);
        case Op::Min: LANES(std::min(a[i] ^ bias, b[i] ^ bias) ^ bias);
        case Op::Abs: LANES(a[i] < 0 ? -a[i] : a[i]);
        case Op::Neg: LANES(-a[i]);
        case Op::Relu: LANES(std::max<int64_t>(a[i], 0));
        case Op::MulAddDst: LANES(a[i] * b[i] + d[i]);
        case Op::MulDstAdd: LANES(d[i] * a[i] + b[i]);
        case Op::ShiftLeft: LANES(uint64_t(b[i]) < 64 ? int64_t(uint64_t(a[i]) << b[i]) : 0);
        case Op::ShiftRight: LANES(shifted_right(a[i], b[i], type));
        default: abort();
    }
}

template <class Wide>
inline void evaluate_as(const Operation& operation, uint8_t* out, const uint8_t* old, const uint8_t* a,
                        const uint8_t* b, bool saturate) {
    alignas(64) Wide d[kVector], x[kVector], y[kVector];
    unpack(x, a, operation.type);
    unpack(y, b, operation.type);
    if (reads_target(operation.op)) unpack(d, old, operation.type);
    evaluate(operation, d, x, y);
    pack(out, d, operation.type, saturate);
}

// Smith's method, as the vendor has it: it squares nothing, so a large divisor does not overflow.
static void divide_complex(float* quotient, float a, float b, float c, float d) {
    if (c == 0 && d == 0) {
        quotient[0] = a / 0.0f, quotient[1] = b / 0.0f;
    } else if (__builtin_fabsf(c) >= __builtin_fabsf(d)) {
        const float ratio = d / c, scale = 1 / (c + d * ratio);
        quotient[0] = (a + b * ratio) * scale, quotient[1] = (b - a * ratio) * scale;
    } else {
        const float ratio = c / d, scale = 1 / (d + c * ratio);
        quotient[0] = (a * ratio + b) * scale, quotient[1] = (b * ratio - a) * scale;
    }
}

static void evaluate_complex(const Operation& operation, uint8_t* out, const uint8_t* a, const uint8_t* b) {
    const Type part = operation.type == Type::C32 ? Type::F16 : Type::F32;
    float d[kVector / 2], x[kVector / 2], y[kVector / 2];
    unpack(x, a, part);
    unpack(y, b, part);
    for (int re = 0, im = 1; im < lanes_of(part); re += 2, im += 2) {
        if (operation.op == Op::Mul) {
            d[re] = x[re] * y[re] - x[im] * y[im], d[im] = x[re] * y[im] + x[im] * y[re];
        } else if (operation.op == Op::Div) {
            divide_complex(d + re, x[re], x[im], y[re], y[im]);
        } else {
            for (const int i : {re, im}) d[i] = operation.op == Op::Add ? x[i] + y[i] : x[i] - y[i];
        }
    }
    pack(out, d, part, false);
}

__attribute__((noinline)) static void evaluate_unpacked(const Operation& operation, uint8_t* out, const uint8_t* old,
                                                        const uint8_t* a, const uint8_t* b, bool saturate) {
    if (is_complex(operation.type)) return evaluate_complex(operation, out, a, b);
    if (!is_float(operation.type)) return evaluate_as<int64_t>(operation, out, old, a, b, saturate);
    // Instructions that only choose or change a sign cannot overflow.
    const Op op = operation.op;
    const bool passes_on = op == Op::Max || op == Op::Min || op == Op::Abs || op == Op::Neg || op == Op::Relu;
    evaluate_as<float>(operation, out, old, a, b, saturate && !passes_on);
}

// Bit operations and the commonest in fp32 go straight from and to the bytes.
void evaluate(const Operation& operation, uint8_t* out, const uint8_t* old, const uint8_t* a, const uint8_t* b,
              bool saturate) {
    const auto real = [](const uint8_t* bytes, size_t i) { return lane_at<float>(bytes, i); };
    if (operation.type == Type::F32) {
        switch (operation.op) {
            case Op::Add: return each_lane<float>(out, [&](size_t i) { return real(a, i) + real(b, i); });
            case Op::Sub: return each_lane<float>(out, [&](size_t i) { return real(a, i) - real(b, i); });
            case Op::Mul: return each_lane<float>(out, [&](size_t i) { return real(a, i) * real(b, i); });
            case Op::Div:
                if (operation.subnormals) break;
                return each_lane<float>(out,
                                        [&](size_t i) { return flushed(flushed(real(a, i)) / flushed(real(b, i))); });
            case Op::Max: return each_lane<float>(out, [&](size_t i) { return larger(real(a, i), real(b, i)); });
            case Op::Min: return each_lane<float>(out, [&](size_t i) { return smaller(real(a, i), real(b, i)); });
            case Op::Abs: return each_lane<float>(out, [&](size_t i) { return __builtin_fabsf(real(a, i)); });
            case Op::MulAddDst:
                return each_lane<float>(out,
                                        [&](size_t i) { return __builtin_fmaf(real(a, i), real(b, i), real(old, i)); });
            case Op::MulDstAdd:
                return each_lane<float>(out,
                                        [&](size_t i) { return __builtin_fmaf(real(old, i), real(a, i), real(b, i)); });
            default: break;
        }
    }
    switch (operation.op) {
        case Op::Move: return each_lane<uint8_t>(out, [&](size_t i) { return a[i]; });
        case Op::And: return each_lane<uint8_t>(out, [&](size_t i) { return a[i] & b[i]; });
        case Op::Or: return each_lane<uint8_t>(out, [&](size_t i) { return a[i] | b[i]; });
        case Op::Xor: return each_lane<uint8_t>(out, [&](size_t i) { return a[i] ^ b[i]; });
        case Op::Not: return each_lane<uint8_t>(out, [&](size_t i) { return ~a[i]; });
        default: return evaluate_unpacked(operation, out, old, a, b, saturate);
    }
}

template <class Wide>
inline Bits relate_as(Relation relation, Type type, const Register& left, const Register& right) {
    Wide a[kVector], b[kVector];
    uint8_t d[kVector];
    unpack(a, left.bytes, type);
    unpack(b, right.bytes, type);
    const int n = lanes_of(type), size = size_of(type);
    if constexpr (std::is_integral_v<Wide>) {
        for (int i = 0; i < n && type == Type::U64; ++i) a[i] ^= bias_of(type), b[i] ^= bias_of(type);
    }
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

Bits relate(Relation relation, Type type, const Register& a, const Register& b) {
    return is_float(type) ? relate_as<float>(relation, type, a, b) : relate_as<int64_t>(relation, type, a, b);
}

template <class Lane>
inline void shuffle_as(uint8_t* out, const uint8_t* in, const int16_t* sources) {
    for (size_t i = 0; i < kVector / sizeof(Lane); ++i) {
        Lane value = 0;
        if (sources[i] >= 0) memcpy(&value, in + sources[i] * sizeof value, sizeof value);
        memcpy(out + i * sizeof value, &value, sizeof value);
    }
}

void shuffle_lanes(Register& out, const Register& in, int size, const int16_t* sources) {
    if (size == 1) shuffle_as<uint8_t>(out.bytes, in.bytes, sources);
    if (size == 2) shuffle_as<uint16_t>(out.bytes, in.bytes, sources);
    if (size == 4) shuffle_as<uint32_t>(out.bytes, in.bytes, sources);
    if (size == 8) shuffle_as<uint64_t>(out.bytes, in.bytes, sources);
    out.undefined = kNone;
    if (!any(in.undefined)) return;
    const Bits lost = touched(in.undefined, size);
    for (int i = 0; i < kVector / size; ++i)
        set(out.undefined, i * size, sources[i] >= 0 && test(lost, sources[i] * size));
    out.undefined = enabled(out.undefined, size);
}

Register shifted_down(const Register& source, int bytes) {
    Register result;

    memcpy(result.bytes, source.bytes + bytes, kVector - bytes);
    result.undefined = kNone;
    for (int i = bytes, end = end_of(source.undefined); i < end; ++i)
        set(result.undefined, i - bytes, test(source.undefined, i));
    return result;
}

void commit(Register& target, const Register& value, const Bits& active, const Bits& unsure, bool merging) {
    if (!merging && !all(active)) memset(target.bytes, 0, kVector);
    blend(target.bytes, value.bytes, active);
    target.undefined = (value.undefined & active) | (merging ? target.undefined & ~active : kNone) | unsure;
}

constexpr uint64_t kAlternate[] = {0x5555555555555555, 0x3333333333333333, 0x0f0f0f0f0f0f0f0f,
                                   0x00ff00ff00ff00ff, 0x0000ffff0000ffff, 0x00000000ffffffff};

Bits spaced(const Bits& bits, int half, int group) {
    return each_word([&](int i) {
        uint64_t word = uint32_t(bits.words[2 * half + i / 2] >> i % 2 * 32);
#pragma GCC unroll 5
        for (int step = 4; step >= 0; --step) {
            if (1 << step >= group) word = (word | word << (1 << step)) & kAlternate[step];
        }
        return word;
    });
}

Bits unspaced(const Bits& low, const Bits& high, int part, int group) {
    const auto close = [=](uint64_t word) {
        word = word >> part * group & kAlternate[__builtin_ctz(group)];
#pragma GCC unroll 5
        for (int step = 0; step < 5; ++step) {
            if (1 << step >= group) word = (word | word >> (1 << step)) & kAlternate[step + 1];
        }
        return word;
    };
    return each_word([&](int i) {
        const uint64_t* pair = (i < 2 ? low : high).words + i % 2 * 2;
        return close(pair[0]) | close(pair[1]) << 32;
    });
}

Bits one_per_lane(const Bits& bytes, int size) {
    Bits lanes = bytes;
    for (; size > 1 && any(lanes); size /= 2) lanes = unspaced(lanes, kNone, 0, 1);
    return lanes;
}

Bits one_per_byte(const Bits& lanes, int size) {
    if (const int end = end_of(lanes); !any(lanes ^ leading(end))) return leading(end * size);
    Bits bytes = lanes;
    for (int left = size; left > 1; left /= 2) bytes = spaced(bytes, 0, 1);
    return enabled(bytes, size);
}

void stretch(uint8_t* out, const uint8_t* in, int size, int ratio, int part) {
    if (size == 2 && ratio == 2)
        return each_lane<uint32_t>(out, [=](size_t i) { return uint32_t{lane_at<uint16_t>(in, i)} << 16 * part; });
    uint8_t lanes[kVector] = {};
    for (int at = 0; at < kVector / ratio; at += size) memcpy(lanes + at * ratio + part * size, in + at, size);
    copy_vector(out, lanes);
}

template <class Narrow, class Wide>
inline void thin_as(uint8_t* out, const uint8_t* in, int part) {
    alignas(64) Narrow lanes[kVector / sizeof(Wide)];
    for (size_t i = 0; i < kVector / sizeof(Wide); ++i)
        lanes[i] = Narrow(lane_at<Wide>(in, i) >> 8 * sizeof(Narrow) * part);
    memcpy(out, lanes, sizeof lanes);
    memset(out + sizeof lanes, 0, kVector - sizeof lanes);
}

void thin(uint8_t* out, const uint8_t* in, int size, int ratio, int part) {
    if (size == 2 && ratio == 2) return thin_as<uint16_t, uint32_t>(out, in, part);
    if (size == 4 && ratio == 2) return thin_as<uint32_t, uint64_t>(out, in, part);
    uint8_t lanes[kVector] = {};
    for (int at = 0; at < kVector / ratio; at += size) memcpy(lanes + at, in + at * ratio + part * size, size);
    copy_vector(out, lanes);
}

void stretch(Register& out, const Register& in, int size, int ratio, int part) {
    if (ratio == 1) return void(out = in);
    if (any(in.undefined))
        return shuffle(out, in, size, [=](int i) { return (i & (ratio - 1)) == part ? i >> ratio / 2 : -1; });
    stretch(out.bytes, in.bytes, size, ratio, part);
    out.undefined = kNone;
}

void thin(Register& out, const Register& in, int size, int ratio, int part) {
    if (ratio == 1) return void(out = in);
    if (any(in.undefined))
        return shuffle(out, in, size, [=](int i) { return i * ratio * size < kVector ? i * ratio + part : -1; });
    thin(out.bytes, in.bytes, size, ratio, part);
    out.undefined = kNone;
}

inline float round_to(Type type, double value, Rounding rounding) {
    if (!__builtin_isfinite(value) || value == 0) return float(value);
    const int bits = type == Type::F32 ? 23 : type == Type::F16 ? 10 : 7, top = type == Type::F16 ? 15 : 127;
    const int unit = std::max(__builtin_ilogb(value), 1 - top) - bits;
    const double result = __builtin_ldexp(round_whole(__builtin_ldexp(value, -unit), rounding), unit);
    const double largest = __builtin_ldexp(2 - __builtin_ldexp(1.0, -bits), top);
    if (__builtin_fabs(result) <= largest) return float(result);
    const bool inwards = rounding == Rounding::Zero || rounding == Rounding::Odd ||
                         rounding == (value > 0 ? Rounding::Floor : Rounding::Ceil);
    return float(__builtin_copysign(inwards ? largest : __builtin_inf(), value));
}

// Rounds to odd, so that a second rounding to float gives what one rounding would.
inline double to_odd_double(int64_t value) {
    return double(value > -(1ll << 53) && value < 1ll << 53 ? value : (value >> 11 | ((value & 0x7ff) != 0)) * 2048);
}

inline int64_t to_whole(double value, Rounding rounding) {
    const double rounded = round_whole(value, rounding);
    return value != value ? 0 : rounded >= 0x1p63 ? INT64_MAX : rounded < -0x1p63 ? INT64_MIN : int64_t(rounded);
}

inline int64_t largest_of(Type type) { return int64_t(~0ull >> (64 - 8 * size_of(type) + is_signed(type))); }
inline int64_t least_of(Type type) { return is_signed(type) ? ~largest_of(type) : 0; }

static int code_at(const uint8_t* bytes, Type type, int i) {
    return is_nibble(type) ? bytes[i / 2] >> i % 2 * 4 & 15 : bytes[i];
}

// From or to a type that has no arithmetic. Such a value is exact in each type that it widens to.
static void convert_narrow(const Conversion& how, uint8_t* out, const uint8_t* in, int n) {
    float reals[kVector / 2] = {};
    int64_t wholes[kVector] = {};
    if (size_of(how.from) == 1) {
        for (int i = 0; i < n; ++i) {
            const int code = code_at(in, how.from, i);
            wholes[i] = (code ^ 8) - 8;
            reals[i] = how.from == Type::I4 ? float(wholes[i]) : widen_minifloat(how.from, code);
        }
        return is_float(how.to) ? pack(out, reals, how.to, false) : pack(out, wholes, how.to, false);
    }
    is_float(how.from) ? unpack(reals, in, how.from) : unpack(wholes, in, how.from);
    memset(out, 0, kVector);
    for (int i = 0; i < n; ++i) {
        int64_t code = wholes[i];
        if (how.to != Type::I4) {
            code = narrow_minifloat(how, reals[i], how.saturate);
        } else {
            if (is_float(how.from)) code = to_whole(reals[i], how.rounding);
            if (how.saturate || __builtin_isinf(reals[i])) code = code < -8 ? -8 : code > 7 ? 7 : code;
        }
        is_nibble(how.to) ? out[i / 2] |= (code & 15) << i % 2 * 4 : out[i] = uint8_t(code);
    }
}

// Only tensors have these casts, which the vendor builds from integer instructions.
static void convert_double(const Conversion& how, uint8_t* out, const uint8_t* in) {
    float reals[kVector / 2] = {};
    int64_t wholes[kVector] = {};
    unpack(wholes, in, Type::I64);
    for (int i = 0; i < lanes_of(Type::F64); ++i) {
        if (how.to == Type::F64) {
            const uint64_t size = wholes[i] < 0 ? -uint64_t(wholes[i]) : wholes[i];
            const int64_t step = int64_t{1} << std::max(11 - __builtin_clzll(size | 1), 0);
            const int64_t rest = wholes[i] % (2 * step);  // beyond an even number of steps, as ties need
            const double value =
                double(wholes[i] - rest) + round_whole(double(rest) / double(step), how.rounding) * double(step);
            wholes[i] = bit_cast<int64_t>(value);
        } else if (is_float(how.to)) {
            reals[i] = round_to(how.to, bit_cast<double>(wholes[i]), how.rounding);
        } else {
            const int64_t whole = to_whole(bit_cast<double>(wholes[i]), how.rounding);
            wholes[i] = std::min(std::max(whole, least_of(how.to)), largest_of(how.to));
        }
    }
    is_float(how.to) ? pack(out, reals, how.to, false) : pack(out, wholes, how.to, false);
}

// The commonest casts, between fp32 and a 16-bit float.
inline bool is_plain(const Conversion& how) {
    const Type other = how.to == Type::F32 ? how.from : how.from == Type::F32 ? how.to : Type::None;
    return (other == Type::F16 || other == Type::BF16) && how.rounding <= Rounding::Even;
}

// Each 16-bit element lies in a lane of its own, or is the `part` of one of 32 bits.
template <class Lane, class Format>
inline void convert_as(const Conversion& how, int part, uint32_t infinity, uint8_t* out, const uint8_t* in) {
    constexpr size_t kLanes = kVector / sizeof(float);
    if (how.to == Type::F32)
        return each_lane<float>(out, [=](size_t i) { return Format::widen(lane_at<Lane>(in, i) >> 16 * part); });
    const uint32_t limit = how.saturate ? infinity : 0x8000;
    alignas(64) Lane lanes[kLanes];
#pragma GCC unroll 8
    for (size_t i = 0; i < kLanes; ++i) lanes[i] = saturated(Format::narrow(lane_at<float>(in, i)), limit) << 16 * part;
    memcpy(out, lanes, sizeof lanes);
}

template <class Lane>
inline void convert_plain(const Conversion& how, int part, uint8_t* out, const uint8_t* in) {
    how.from == Type::F16 || how.to == Type::F16 ? convert_as<Lane, Fp16Format>(how, part, 0x7c00, out, in)
                                                 : convert_as<Lane, Bf16Format>(how, part, 0x7f80, out, in);
}

void convert_lanes(const Conversion& how, uint8_t* out, const uint8_t* in) {
    if (is_plain(how)) return convert_plain<uint32_t>(how, how.part, out, in);
    const int from = cast_size(how.from, how.to), to = cast_size(how.to, how.from);
    alignas(64) uint8_t dense[kVector];
    if (from < to) {
        thin(dense, in, from, to / from, how.part);
        return convert(how, out, dense);
    }
    copy_vector(dense, in);
    convert(how, dense, in);
    from == to ? copy_vector(out, dense) : stretch(out, dense, to, from / to, how.part);
}

__attribute__((noinline)) static void convert_unpacked(const Conversion& how, uint8_t* out, const uint8_t* in) {
    if (how.to == Type::F64 || how.from == Type::F64) return convert_double(how, out, in);
    const int n = std::min(lanes_of(how.to), lanes_of(how.from));
    if (how.to >= Type::I4 || how.from >= Type::I4) return convert_narrow(how, out, in, n);
    const bool saturate = how.saturate;
    float reals[kVector / 2] = {};
    if (is_float(how.from)) unpack(reals, in, how.from);
    if (is_float(how.from) && is_float(how.to) && how.from != how.to && how.rounding <= Rounding::Even)
        return pack(out, reals, how.to, saturate);
    int64_t wholes[kVector] = {};
    if (!is_float(how.from)) unpack(wholes, in, how.from);
    // A float that is too large for 32 bits or more saturates in either mode.
    const bool clamps = size_of(how.to) < 8 && (saturate || (is_float(how.from) && size_of(how.to) == 4));
    for (int i = 0; i < n; ++i) {
        if (!is_float(how.to)) {
            if (is_float(how.from)) wholes[i] = to_whole(reals[i], how.rounding);
            if (clamps) wholes[i] = std::min(std::max(wholes[i], least_of(how.to)), largest_of(how.to));
        } else if (how.to == how.from) {
            reals[i] = float(round_whole(reals[i], how.rounding));
        } else {
            const double value = is_float(how.from) ? double{reals[i]} : to_odd_double(wholes[i]) * how.scale;
            reals[i] = round_to(how.to, value, how.rounding);
        }
    }
    is_float(how.to) ? pack(out, reals, how.to, saturate && how.to != how.from) : pack(out, wholes, how.to, saturate);
}

void convert(const Conversion& how, uint8_t* out, const uint8_t* in) {
    is_plain(how) ? convert_plain<uint16_t>(how, 0, out, in) : convert_unpacked(how, out, in);
}

uint64_t convert_scalar(const Conversion& asked, uint64_t bits) {
    Conversion how = asked;
    how.saturate = !is_float(how.to) && !is_minifloat(how.to);
    Register in, out;
    memcpy(in.bytes, &bits, sizeof bits);
    convert(how, out.bytes, in.bytes);
    memcpy(&bits, out.bytes, sizeof bits);
    return bits;
}

inline uint64_t identity(Op op, Type type) {
    if (op == Op::Add) return 0;
    const bool max = op == Op::Max;
    if (type == Type::F32) return max ? 0xff800000u : 0x7f800000u;
    if (type == Type::F16) return max ? 0xfc00u : 0x7c00u;
    return uint64_t(max ? least_of(type) : largest_of(type));
}

Register fold(Op op, Type type, const Register& in, const Bits& active, int group, bool saturate) {
    const int size = size_of(type), results = lanes_of(type) / group;
    Register result;
    alignas(64) uint8_t even[kVector], odd[kVector];
    if (!all(active)) splat(result, identity(op, type), size);
    blend(result.bytes, in.bytes, active);
    for (int width = group; width > 1; width /= 2) {
        thin(even, result.bytes, size, 2, 0);
        thin(odd, result.bytes, size, 2, 1);
        evaluate({op, type}, result.bytes, even, even, odd, saturate);
    }
    memset(result.bytes + results * size, 0, kVector - results * size);
    const Bits lost = in.undefined & active;
    Bits groups = {};
    for (int at = first_of(lost); at < end_of(lost); ++at) set(groups, at / size / group, test(lost, at));
    result.undefined = one_per_byte(groups, size);
    return result;
}

int lane_holding(const Register& in, const Bits& active, const Register& wanted, int size) {
    int at = 0;
    while (at < kVector && !(test(active, at) && !memcmp(in.bytes + at, wanted.bytes, size))) at += size;
    return at / size;
}

}  // namespace bn3dlab::emu
