// Sets of bytes: of one register, and of all UB.
#pragma once
#include <string.h>

#include <vector>

#include "../include/emulator/abi.h"

namespace bn3dlab::emu {

// These run several times for each instruction, and -O2 would leave some as calls.
#define HOT __attribute__((always_inline, flatten)) inline
#define INLINED __attribute__((always_inline)) inline  // without what it calls

constexpr Bits kNone = {}, kAll = {{~0ull, ~0ull, ~0ull, ~0ull}};

template <class F>
HOT Bits each_word(F word) {
    return {{word(0), word(1), word(2), word(3)}};
}
HOT Bits operator&(const Bits& a, const Bits& b) {
    return each_word([&](int i) { return a.words[i] & b.words[i]; });
}
HOT Bits operator|(const Bits& a, const Bits& b) {
    return each_word([&](int i) { return a.words[i] | b.words[i]; });
}
HOT Bits operator^(const Bits& a, const Bits& b) {
    return each_word([&](int i) { return a.words[i] ^ b.words[i]; });
}
HOT Bits operator~(const Bits& a) { return a ^ kAll; }
HOT bool any(const Bits& a) { return a.words[0] | a.words[1] | a.words[2] | a.words[3]; }
HOT bool all(const Bits& a) { return !~(a.words[0] & a.words[1] & a.words[2] & a.words[3]); }
HOT bool test(const Bits& a, int bit) { return a.words[bit >> 6] >> (bit & 63) & 1; }
HOT void set(Bits& a, int bit, bool on = true) { a.words[bit >> 6] |= uint64_t{on} << (bit & 63); }

HOT Bits leading(int64_t count) {
    if (count >= kVector) return kAll;
    return each_word([&](int i) -> uint64_t {
        const int64_t left = count - 64 * i;
        return left >= 64 ? ~0ull : left <= 0 ? 0 : (1ull << left) - 1;
    });
}

// The first set bit (kVector if none), and one past the last (0 if none).
HOT int first_of(const Bits& a) {
    for (int i = 0; i < 4; ++i) {
        if (a.words[i]) return 64 * i + __builtin_ctzll(a.words[i]);
    }
    return kVector;
}

HOT int end_of(const Bits& a) {
    if (a.words[3]) return 256 - __builtin_clzll(a.words[3]);
    if (a.words[2]) return 192 - __builtin_clzll(a.words[2]);
    if (a.words[1]) return 128 - __builtin_clzll(a.words[1]);
    return a.words[0] ? 64 - __builtin_clzll(a.words[0]) : 0;
}

HOT uint64_t lowest_bits(int size) {
    return size == 1   ? ~0ull
           : size == 2 ? 0x5555555555555555ull
           : size == 4 ? 0x1111111111111111ull
                       : 0x0101010101010101ull;
}

// The bytes of the elements that a mask enables: each element goes by its lowest bit.
HOT Bits enabled(const Bits& mask, int size) {
    const uint64_t lowest = lowest_bits(size), whole = (1u << size) - 1, *w = mask.words;
    return {{(w[0] & lowest) * whole, (w[1] & lowest) * whole, (w[2] & lowest) * whole, (w[3] & lowest) * whole}};
}

// The bytes of the elements that have any byte in the set.
HOT Bits touched(const Bits& bytes, int size) {
    if (!any(bytes)) return kNone;
    return enabled(each_word([&](int i) {
                       uint64_t word = bytes.words[i];
                       if (size > 1) word |= word >> 1;
                       if (size > 2) word |= word >> 2;
                       return size > 4 ? word | word >> 4 : word;
                   }),
                   size);
}

// The bytes of one 32-byte block, and those of a set that lie in it.
HOT Bits block_bits(int block) { return leading((block + 1) * kBlock) & ~leading(block * kBlock); }
HOT uint32_t in_block(const Bits& bits, int block) { return uint32_t(bits.words[block / 2] >> block % 2 * kBlock); }

// In the widest moves that the host has. A loop over lanes would stall on the narrower stores of memcpy.
HOT void copy_vector(void* target, const void* source) {
    typedef uint8_t Quarter __attribute__((vector_size(kVector / 4), aligned(1), may_alias));
    const Quarter* const from = static_cast<const Quarter*>(source);
    Quarter* const to = static_cast<Quarter*>(target);
    to[0] = from[0], to[1] = from[1], to[2] = from[2], to[3] = from[3];
}

// Fills a register, which `lane` may read.
template <class Lane, class F>
HOT void each_lane(uint8_t* out, F lane) {
    alignas(64) Lane lanes[kVector / sizeof(Lane)];
#pragma GCC unroll 8
    for (size_t i = 0; i < kVector / sizeof(Lane); ++i) lanes[i] = lane(i);
    copy_vector(out, lanes);
}

template <class Lane>
HOT Lane lane_at(const void* bytes, size_t i) {
    Lane value;
    memcpy(&value, static_cast<const uint8_t*>(bytes) + i * sizeof value, sizeof value);
    return value;
}

void blend_part(uint8_t* target, const uint8_t* source, const Bits& where);

HOT void blend(uint8_t* target, const uint8_t* source, const Bits& where) {
    all(where) ? copy_vector(target, source) : blend_part(target, source, where);
}

class Bitmap {
public:
    void reset(int64_t bits, bool on) { words_.assign(bits / 64 + 6, on ? ~0ull : 0); }
    bool at(int64_t bit) const { return words_[bit >> 6] >> (bit & 63) & 1; }

    HOT Bits get(int64_t from) const {
        const uint64_t* word = &words_[from >> 6];
        const int shift = from & 63;
        if (!shift) return each_word([&](int i) { return word[i]; });
        return each_word([&](int i) { return word[i] >> shift | word[i + 1] << (64 - shift); });
    }

    HOT void put(int64_t from, const Bits& value, const Bits& where) {
        uint64_t* word = &words_[from >> 6];
        const int shift = from & 63;
        const Bits bits = value & where;
        const auto moved = [=](const Bits& set, int i) {
            return (i < 4 ? set.words[i] << shift : 0) | (i ? set.words[i - 1] >> (64 - shift) : 0);
        };
        const auto aligned = [&](int i) { word[i] = (word[i] & ~where.words[i]) | bits.words[i]; };
        const auto shifted = [&](int i) { word[i] = (word[i] & ~moved(where, i)) | moved(bits, i); };
        if (shift) {
            shifted(0), shifted(1), shifted(2), shifted(3), shifted(4);
        } else {
            aligned(0), aligned(1), aligned(2), aligned(3);
        }
    }

    HOT bool any_of(int64_t from, int64_t count) const {
        for (; count > kVector; from += kVector, count -= kVector) {
            if (any(get(from))) return true;
        }
        return any(get(from) & leading(count));
    }

    void fill(int64_t from, int64_t to, bool on);

private:
    std::vector<uint64_t> words_;
};

}  // namespace bn3dlab::emu
