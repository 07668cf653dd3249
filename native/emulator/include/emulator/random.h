// PhiloxRandom: the Philox 4x32 generator of Salmon and others, with the same bits as on a card.
#pragma once
#include "composite.h"

namespace AscendC {

using PhiloxKey = uint32_t[2];
using PhiloxCounter = uint32_t[4];  // lowest word first

namespace detail {

// Returns word `index` of the stream that starts at the counter. Each count gives four words.
inline uint32_t philox_word(const PhiloxKey& key, const PhiloxCounter& counter, uint32_t index, int rounds) {
    uint32_t words[4];
    uint64_t carry = index / 4;
    for (int i = 0; i < 4; ++i, carry >>= 32) words[i] = uint32_t(carry += counter[i]);
    for (int round = 0; round < rounds; ++round) {
        const uint64_t first = uint64_t{0xD2511F53} * words[0], second = uint64_t{0xCD9E8D57} * words[2];
        words[0] = uint32_t(second >> 32) ^ words[1] ^ (key[0] + round * 0x9E3779B9u);
        words[1] = uint32_t(second);
        words[2] = uint32_t(first >> 32) ^ words[3] ^ (key[1] + round * 0xBB67AE85u);
        words[3] = uint32_t(first);
    }
    return words[index % 4];
}

}  // namespace detail

// A float takes the low 23 bits of its word, as a fraction of 1.
template <uint16_t rounds = 7, class T>
inline void PhiloxRandom(const LocalTensor<T>& dst, const PhiloxKey& key, const PhiloxCounter& counter, uint16_t count,
                         BN3DLAB_SITE) {
    static_assert(sizeof(T) == 4 && (rounds == 7 || rounds == 10),
                  "PhiloxRandom takes 32-bit types, and 7 or 10 rounds");
    if (!detail::Composite("PhiloxRandom", site).writes(dst, count).emit(2 * rounds + 2, count * sizeof(T))) return;
    for (uint32_t i = 0; i < count; ++i) {
        const uint32_t word = detail::philox_word(key, counter, i, rounds);
        detail::put(dst, i,
                    detail::Element<T>{std::is_integral_v<T> ? T(word) : T((word & 0x7fffff) * 0x1p-23f), false});
    }
}

}  // namespace AscendC
