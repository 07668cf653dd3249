// Casts between half and int4b_t, of which a byte holds two, the first in its low bits.
#pragma once
#include "composite.h"

namespace AscendC::detail {

inline bool is_even(uint32_t count, emu::Call call) {
    if (count % 2) emu::misuse("has an odd count of 4-bit elements", call);
    return count % 2 == 0;
}

template <class T>
void cast_nibbles(const LocalTensor<int4b_t>& dst, const LocalTensor<T>& src, RoundMode mode, uint32_t count,
                  emu::Site site) {
    static_assert(std::is_same_v<T, half>, "Cast to int4b_t is emulated from half");
    const auto bytes = dst.ReinterpretCast<uint8_t>();
    Composite call("Cast", site);
    if (!is_even(count, call.call) || !call.reads(src, count).writes(bytes, count / 2).emit(1, count * sizeof(T)))
        return;
    const auto nibble = [&](T value) {
        const int whole = int8_t(emu::convert_scalar({emu::Type::I8, emu::Type::F16, emu::Rounding(mode)}, value.bits));
        return (whole < -8 ? -8 : whole > 7 ? 7 : whole) & 15;
    };
    for (uint32_t i = 0; i < count; i += 2) {
        const Element<T> low = element(src, i), high = element(src, i + 1);
        put(bytes, i / 2,
            Element<uint8_t>{uint8_t(nibble(low.value) | nibble(high.value) << 4), low.undefined || high.undefined});
    }
}

template <class T>
void cast_nibbles(const LocalTensor<T>& dst, const LocalTensor<int4b_t>& src, RoundMode, uint32_t count,
                  emu::Site site) {
    static_assert(std::is_same_v<T, half>, "Cast from int4b_t is emulated to half");
    const auto bytes = src.ReinterpretCast<uint8_t>();
    Composite call("Cast", site);
    if (!is_even(count, call.call) || !call.reads(bytes, count / 2).writes(dst, count).emit(1, count * sizeof(T)))
        return;
    for (uint32_t i = 0; i < count; ++i) {
        const Element<uint8_t> byte = element(bytes, i / 2);
        put(dst, i, Element<T>{((byte.value >> i % 2 * 4 & 15) ^ 8) - 8, byte.undefined});
    }
}

}  // namespace AscendC::detail
