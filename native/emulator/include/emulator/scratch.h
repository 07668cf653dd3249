// The least scratch of the high-level calls, in bytes, as the vendor's Get...MaxMinTmpSize functions give it.
// The element-wise functions have theirs in the rows of math.h.
#pragma once
#include "language.h"

namespace AscendC::detail::least {

constexpr bool k950 = emu::kIs950<>;
constexpr int64_t kBlock = emu::kBlock, kVector = emu::kVector;

constexpr int64_t parts(int64_t count, int64_t each) { return (count + each - 1) / each; }
constexpr int64_t rounded(int64_t count, int64_t each) { return parts(count, each) * each; }
constexpr int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }

// The largest power of two up to `count`, and the largest below it, at which a sum by halves folds first.
constexpr int64_t power_up_to(int64_t count) { return count < 2 ? 1 : 2 * power_up_to(count / 2); }
constexpr int64_t power_below(int64_t count) { return power_up_to(count - 1); }

template <class T>
constexpr int64_t repeats(int for_half, int for_float) {
    return kVector * (sizeof(T) == 2 ? for_half : for_float);
}

template <class T>
constexpr int64_t of_Power(bool two_tensors, int64_t count) {
    if (k950) return std::is_integral_v<T> ? 0 : 12 * count;
    return std::is_integral_v<T> ? kVector * (7 - two_tensors) : repeats<T>(8, 6 - two_tensors);
}

template <class T>
constexpr int64_t of_Fmod(bool, int64_t) {
    return repeats<T>(8, 1);
}

constexpr int64_t sum(int64_t length, int64_t size) { return rounded(parts(length * size, kVector) * size, kBlock); }

constexpr int64_t mean(int64_t length, int64_t size, int64_t accumulator) {
    const int64_t widened = accumulator > size ? rounded(length * size, kBlock) / size * accumulator : 0;
    return rounded(parts(length * accumulator, kVector), kBlock) + widened;
}

constexpr int64_t reduction(bool adds, bool along_rows, int64_t rows, int64_t length, int64_t size) {
    if (!along_rows) return power_below(rows) * rounded(length * size, kBlock);
    if (adds) return length <= 64 ? 0 : rows * (rows > 1 ? power_below(length) : power_up_to(length)) * size;
    return length * size <= kBlock ? 0 : rows * (length * size < kVector ? kBlock : kVector);
}

constexpr int64_t softmax(int64_t rows, int64_t length, int64_t size) {
    if (!k950) return 4 * (kBlock / size + length + 64);
    return 4 * greater(rows * (8 + length) + 256 + rounded(rows, 8), rows * (kBlock / size + length));
}

constexpr int64_t softmax_grad(int64_t rows, int64_t length, int64_t size, bool front) {
    if (k950) return 4 * rounded(rows, 64) * (front ? 1 : 2);
    return 4 * (size == 2 ? 32 + 3 * length + 64 : (front ? 8 : 16) + length + 64);
}

constexpr int64_t broadcast(int64_t given_rows, int64_t given_length, int64_t rows, int64_t length, int64_t size) {
    if (k950) return 0;
    const int64_t given = given_rows * given_length, lanes = kBlock / size;
    const int64_t as_halves = size == 1 ? 2 * (rounded(given, 16) + rounded(rows * length, 16)) : 0;
    if (given == 1 || given == rows * length) return size == 1 ? as_halves + kBlock : 0;
    if (given_length > 1) return as_halves + kBlock;
    return as_halves + kBlock * (lanes + (length % lanes ? rounded(length, lanes) : 0));
}

constexpr int64_t cumulation(int64_t rows, int64_t length, int64_t size, bool last_axis) {
    return last_axis ? 16 * length * size * (size == 2 ? 3 : 2) : size == 2 ? 4 * rows * length : 0;
}

constexpr int64_t selection(int64_t count, int64_t mask_copy) {
    return greater(1024, 2 * rounded(count < 4096 ? count : 4096, kBlock) + 512) + rounded(mask_copy, kBlock);
}

constexpr int64_t normalize(int64_t rows, int64_t length, int64_t size, int64_t gamma_size) {
    const int64_t row = 4 * rounded(length, kBlock / size);
    return k950 ? 0 : greater(rounded(4 * rows, kBlock), row * (gamma_size == 4 ? 2 : 4));
}

constexpr int64_t layer_norm(int64_t rows, int64_t length, int64_t size, bool rstd) {
    if (k950) return 4 * (rounded(parts(length, 64), 128) + rows * (rstd ? 1 : 2));
    return rounded(4 * rows, kBlock) + normalize(rows, length, size, size);
}

constexpr int64_t welford_update(int64_t size, bool reuse) { return k950 ? 0 : kVector * (size == 2 ? 3 : 2 - reuse); }

constexpr int64_t welford_finalize(int64_t length) {
    return k950 ? 4 * (length + rounded(power_up_to(length) / 64, 128)) : 4 * kVector;
}

// `index_size` is 0 with no indices, and `reuse` sorts within the sources.
constexpr int64_t radix_sort(int64_t count, int64_t size, int64_t index_size, bool given_indices, bool reuse) {
    const bool makes_indices = index_size && !given_indices;
    const int64_t copies =
        size == 1 ? -2 * makes_indices : 4 * makes_indices + (reuse ? 0 : size + given_indices * index_size);
    return 512 + rounded(count, kBlock) * (7 + copies);
}

}  // namespace AscendC::detail::least
