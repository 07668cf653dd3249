// The host's 16-bit floats, with which tiling packs a scalar for the kernel. Both round to nearest even.
#pragma once

namespace Ops::Base {

struct fp16_t {
    fp16_t() = default;
    fp16_t(const uint16_t& bits) : val(bits) {}
    template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
    fp16_t(Number number) {
        const double size = std::fabs(static_cast<double>(number));
        const int exponent = size < 0x1p-14 ? -14 : std::ilogb(size);
        if (size < 65520) {
            val = ((exponent + 14) << 10) + static_cast<int>(std::nearbyint(std::ldexp(size, 10 - exponent)));
        } else {
            val = std::isnan(size) ? 0x7e00 : 0x7c00;
        }
        val |= std::signbit(static_cast<double>(number)) << 15;
    }
    operator float() const { return toFloat(); }
    float toFloat() const {
        const int exponent = (val >> 10) & 31, fraction = val & 1023;
        float size = exponent ? std::ldexp(1024.f + fraction, exponent - 25) : std::ldexp(1.f * fraction, -24);
        if (exponent == 31) size = fraction ? NAN : INFINITY;
        return val >> 15 ? -size : size;
    }
    uint16_t val = 0;
};

struct bfloat16 {
    struct FromBits {};
    static constexpr FromBits from_bits() { return {}; }

    bfloat16() = default;
    bfloat16(uint16_t bits, FromBits) : value(bits) {}
    bfloat16(float number) {
        uint32_t bits;
        memcpy(&bits, &number, 4);
        value = std::isnan(number) ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    }
    operator float() const {
        const uint32_t bits = uint32_t{value} << 16;
        float number;
        memcpy(&number, &bits, 4);
        return number;
    }
    uint16_t value = 0;
};

}  // namespace Ops::Base
