// The host's side of the high-level vector calls. The sizes of scratch buffers are CANN's, since they shape a tiling.
// Of a call's tiling struct only the shape is filled in: the emulator reads none of it, and the answer says that it is
// not CANN's.
#pragma once
#include "kernel_tiling.h"
#include "math.h"

namespace bn3dlab::host {

void note_estimate(const char* function);
inline bool has_registers() { return fact("NpuArch") == 3510; }
inline uint32_t round_up(uint32_t size, uint32_t unit) { return (size + unit - 1) / unit * unit; }
inline uint32_t last_axis(const ge::Shape& shape) { return shape.GetDim(shape.GetDimNum() - 1); }
inline uint32_t row_count(const ge::Shape& shape) {
    return last_axis(shape) ? shape.GetShapeSize() / last_axis(shape) : 0;
}

// A pairwise sum first folds down to a power of two.
inline uint32_t folded(uint32_t count, bool halve) {
    const uint32_t power = Ops::Base::LastPow2(count);
    return power == count && halve ? power / 2 : power;
}

}  // namespace bn3dlab::host

namespace optiling {

// clang-format off
#define BN3DLAB_WORDS(a, b, c, d) \
    TILING_DATA_FIELD_DEF(uint32_t, a) TILING_DATA_FIELD_DEF(uint32_t, b) \
    TILING_DATA_FIELD_DEF(uint32_t, c) TILING_DATA_FIELD_DEF(uint32_t, d)

BEGIN_TILING_DATA_DEF(SoftMaxTiling)
BN3DLAB_WORDS(srcM, srcK, srcSize, outMaxM)
BN3DLAB_WORDS(outMaxK, outMaxSize, splitM, splitK)
BN3DLAB_WORDS(splitSize, reduceM, reduceK, reduceSize)
BN3DLAB_WORDS(rangeM, tailM, tailSplitSize, tailReduceSize)
END_TILING_DATA_DEF

BEGIN_TILING_DATA_DEF(LayerNormSeparateTiling)
BN3DLAB_WORDS(aLength, rLength, halfAddRepeatTimes, rHeadLength)
TILING_DATA_FIELD_DEF_ARR(uint32_t, sizeof(::LayerNormSeparateTiling) / 4 - 4, rest)
END_TILING_DATA_DEF
#undef BN3DLAB_WORDS
// clang-format on

}  // namespace optiling

namespace AscendC {

using TensorShape = ge::Shape;
using TensorDataType = ge::DataType;
enum class ReducePattern : uint32_t { AR, RA };

inline void GetReduceSumMaxMinTmpSize(const ge::Shape& shape, ge::DataType, ReducePattern pattern, bool, bool reuse,
                                      uint32_t& most, uint32_t& least) {
    using namespace bn3dlab::host;
    const uint32_t rows = shape.GetDim(0), columns = shape.GetDim(1);
    const uint32_t along_rows = columns <= 64 ? 0 : rows * folded(columns, rows > 1);
    const uint32_t along_columns = folded(rows, rows > 1) * round_up(columns, 8);
    most = least = reuse ? 0 : 4 * (pattern == ReducePattern::AR ? along_rows : along_columns);
}

inline void GetReduceMaxMaxMinTmpSize(const ge::Shape& shape, ge::DataType type, ReducePattern pattern, bool,
                                      bool reuse, uint32_t& most, uint32_t& least) {
    using namespace bn3dlab::host;
    const uint32_t rows = shape.GetDim(0), bytes = shape.GetDim(1) * ge::GetSizeByDataType(type);
    const uint32_t along_rows = rows * (bytes <= 32 ? 0 : bytes < 256 ? 32 : 256);
    most = least = reuse ? 0 : pattern == ReducePattern::AR ? along_rows : folded(rows, rows > 1) * round_up(bytes, 32);
}

constexpr auto GetReduceMeanMaxMinTmpSize = GetReduceSumMaxMinTmpSize;
constexpr auto GetReduceMinMaxMinTmpSize = GetReduceMaxMaxMinTmpSize;

inline void GetWelfordUpdateMaxMinTmpSize(const ge::Shape& shape, uint32_t item_bytes, uint32_t, bool reuse, bool,
                                          uint32_t& most, uint32_t& least) {
    least = bn3dlab::host::has_registers() ? 0 : 256 * (item_bytes == 2 ? 3 : reuse ? 1 : 2);
    most = (shape.GetShapeSize() + 63) / 64 * least;
}

inline void GetWelfordFinalizeMaxMinTmpSize(const ge::Shape& shape, uint32_t, bool, uint32_t& most, uint32_t& least) {
    using namespace bn3dlab::host;
    const uint32_t length = last_axis(shape);
    least = has_registers() ? 4 * (length + round_up(folded(length, false) / 64, 128)) : 1024;
    most = has_registers() ? least : std::max(least, 8 * (64 + length));
}

inline void GetNormalizeMaxMinTmpSize(const ge::Shape& shape, uint32_t gamma_bytes, uint32_t item_bytes, bool, bool,
                                      bool, uint32_t& most, uint32_t& least) {
    using namespace bn3dlab::host;
    const uint32_t rows = shape.GetDim(0), row_bytes = 4 * round_up(shape.GetDim(1), 32 / item_bytes);
    most = has_registers() ? 0 : 2 * row_bytes * (1 + round_up(rows, 8));
    least = has_registers() ? 0 : std::max(round_up(4 * rows, 32), (gamma_bytes == 4 ? 2 : 4) * row_bytes);
}

inline void GetLayerNormMaxMinTmpSize(const ge::Shape& shape, uint32_t item_bytes, bool reuse, bool rstd,
                                      bool only_output, uint32_t& most, uint32_t& least) {
    using namespace bn3dlab::host;
    const uint32_t rows = shape.GetDim(0);
    if (has_registers()) {
        most = least = 4 * (round_up((last_axis(shape) + 63) / 64, 128) + (rstd ? rows : 2 * rows));
        return;
    }
    GetNormalizeMaxMinTmpSize(shape, item_bytes, item_bytes, reuse, rstd, only_output, most, least);
    most += round_up(4 * rows, 32);
    least += round_up(4 * rows, 32);
}

inline void GetLayerNormNDTilingInfo(const ge::Shape& shape, uint32_t, uint32_t, bool, bool,
                                     optiling::LayerNormSeparateTiling& tiling) {
    bn3dlab::host::note_estimate("GetLayerNormNDTilingInfo");
    tiling.set_aLength(shape.GetDim(0));
    tiling.set_rLength(bn3dlab::host::last_axis(shape));
}

inline void GetLayerNormNDTilingInfo(const ge::Shape& shape, uint32_t, uint32_t, bool, bool,
                                     ::LayerNormSeparateTiling& tiling) {
    bn3dlab::host::note_estimate("GetLayerNormNDTilingInfo");
    tiling = {static_cast<uint32_t>(shape.GetDim(0)), bn3dlab::host::last_axis(shape)};
}

// In floats, with `extra` more for each row.
inline uint32_t SoftMaxScratch_(const ge::Shape& shape, uint32_t extra, uint32_t head = 8) {
    using namespace bn3dlab::host;
    const uint32_t rows = row_count(shape), columns = last_axis(shape);
    return std::max(rows * (columns + extra), has_registers() ? rows * (head + columns) + 256 + round_up(rows, 8) : 0);
}

inline uint32_t GetSoftMaxMaxTmpSize(const ge::Shape& shape, uint32_t item_bytes, bool) {
    return 4 * SoftMaxScratch_(shape, 32 / item_bytes + 64);
}

inline uint32_t GetSoftMaxMinTmpSize(const ge::Shape& shape, uint32_t item_bytes, bool) {
    using namespace bn3dlab::host;
    return 4 * (has_registers() ? SoftMaxScratch_(shape, 32 / item_bytes) : 32 / item_bytes + last_axis(shape) + 64);
}

inline void SoftMaxTilingFunc(const ge::Shape& shape, uint32_t item_bytes, uint32_t, ::SoftMaxTiling& tiling) {
    using namespace bn3dlab::host;
    note_estimate("SoftMaxTilingFunc");
    const uint32_t rows = row_count(shape), columns = last_axis(shape), block = 32 / item_bytes;
    tiling = {rows, columns, rows * columns, rows, block, rows * block};
}

inline void SoftMaxTilingFunc(const ge::Shape& shape, uint32_t item_bytes, uint32_t room,
                              optiling::SoftMaxTiling& tiling) {
    ::SoftMaxTiling plain;
    SoftMaxTilingFunc(shape, item_bytes, room, plain);
    tiling.set_srcM(plain.srcM);
    tiling.set_srcK(plain.srcK);
    tiling.set_srcSize(plain.srcSize);
    tiling.set_outMaxM(plain.outMaxM);
    tiling.set_outMaxK(plain.outMaxK);
    tiling.set_outMaxSize(plain.outMaxSize);
}

inline uint32_t GetSoftMaxFlashV2MinTmpSize(const ge::Shape& shape, uint32_t item_bytes, uint32_t sum_bytes,
                                            bool update, bool basic_block = false, bool broadcast = false) {
    using namespace bn3dlab::host;
    const uint32_t rows = row_count(shape), columns = last_axis(shape), block = 32 / sum_bytes;
    const bool half = item_bytes == 2;
    if (has_registers()) {
        if (!update) return 4 * SoftMaxScratch_(shape, block, basic_block ? 4 : 8);
        if (!half) return 4 * (round_up(rows, 64) + rows * 2 * block);
        return 4 * (round_up(2 * rows, 128) + rows * (columns + (sum_bytes == 2 ? 2 : 3) * block));
    }
    const bool whole = basic_block && columns % 64 == 0;
    const uint32_t row = block + 64 + (half ? columns : 0) + (whole ? 64 * (columns == 1024) : half * block);
    return 4 * row * (broadcast ? std::min(32 / item_bytes, rows) : whole ? 8 : 1);
}

template <class Tiling>
void SoftMaxFlashV2TilingFunc(const ge::Shape& shape, uint32_t, uint32_t sum_bytes, uint32_t room, Tiling& tiling, bool,
                              bool = false, bool = false) {
    SoftMaxTilingFunc(shape, sum_bytes, room, tiling);
}

inline bool GetExpMaxMinTmpSize(const ge::Shape& shape, uint32_t item_bytes, bool reuse, uint32_t& most,
                                uint32_t& least) {
    const uint32_t buffers = item_bytes != 4 ? 4 : reuse ? 2 : 3;
    least = buffers * 256;
    most = std::max<uint32_t>(least, buffers * 4 * shape.GetShapeSize());
    return true;
}

// So many buffers of the input's size, and of one repeat at least.
#define BN3DLAB_SCRATCH(Name, for_half, for_float)                                                                 \
    inline void Get##Name##MaxMinTmpSize(const ge::Shape& shape, uint32_t item_bytes, [[maybe_unused]] bool reuse, \
                                         uint32_t& most, uint32_t& least) {                                        \
        const uint32_t buffers = item_bytes == 4 ? (for_float) : (for_half);                                       \
        least = buffers * 256;                                                                                     \
        most = std::max<uint32_t>(least, buffers * item_bytes * shape.GetShapeSize());                             \
    }                                                                                                              \
    inline void Get##Name##TmpBufferFactorSize(uint32_t item_bytes, uint32_t& buffers, uint32_t& extra_bytes) {    \
        [[maybe_unused]] const bool reuse = false;                                                                 \
        buffers = item_bytes == 4 ? (for_float) : (for_half);                                                      \
        extra_bytes = 0;                                                                                           \
    }

BN3DLAB_SCRATCH(Acos, 6, 2)
BN3DLAB_SCRATCH(Asin, 6, 2)
BN3DLAB_SCRATCH(Atan, 12, 5)
BN3DLAB_SCRATCH(Cos, 8, reuse ? 2 : 3)
BN3DLAB_SCRATCH(Cosh, 6, 2)
BN3DLAB_SCRATCH(Erf, 8, 3)
BN3DLAB_SCRATCH(Erfc, 16, 7)
BN3DLAB_SCRATCH(Fmod, 8, 1)
BN3DLAB_SCRATCH(Log, 0, 0)
BN3DLAB_SCRATCH(Log10, 0, 0)
BN3DLAB_SCRATCH(Sigmoid, 1, 1)
BN3DLAB_SCRATCH(Sign, 3, 3)
BN3DLAB_SCRATCH(Sin, 8, reuse ? 2 : 3)
BN3DLAB_SCRATCH(Sinh, 4, 1)
BN3DLAB_SCRATCH(Tan, 10, 4)
BN3DLAB_SCRATCH(Tanh, 4, 1)
#undef BN3DLAB_SCRATCH

inline void GetLog2TmpBufferFactorSize(uint32_t item_bytes, uint32_t& buffers, uint32_t& extra_bytes) {
    buffers = item_bytes == 4 ? 0 : 2;
    extra_bytes = 0;
}

inline void GetPowerTmpBufferFactorSize(bool base_is_tensor, bool exponent_is_tensor, bool integer, uint32_t item_bytes,
                                        uint32_t& buffers, uint32_t& extra_bytes) {
    const bool registers = bn3dlab::host::has_registers(), has_scalar = !base_is_tensor || !exponent_is_tensor;
    if (registers) {
        buffers = integer ? 0 : item_bytes == 4 ? 3 : 6;
    } else {
        buffers = integer ? 6 + has_scalar : item_bytes == 4 ? 4 + has_scalar : 14;
    }
    extra_bytes = registers || integer ? 0 : 256;
}

enum class SortType { RADIX_SORT, MERGE_SORT };

struct SortConfig {
    SortType type = SortType::RADIX_SORT;
    bool isDescend = false, hasSrcIndex = false, hasDstIndex = false;
};

inline uint32_t GetConcatTmpSize(const platform_ascendc::PlatformAscendC&, uint32_t, uint32_t) { return 0; }
inline uint32_t GetSortTmpSize(const platform_ascendc::PlatformAscendC&, uint32_t count, uint32_t) { return 8 * count; }

inline void GetSortMaxMinTmpSize(const ge::Shape& shape, ge::DataType value_type, ge::DataType index_type, bool reuse,
                                 const SortConfig& config, uint32_t& most, uint32_t& least) {
    const uint32_t count = shape.GetShapeSize(), value_bytes = ge::GetSizeByDataType(value_type);
    const bool makes_indices = config.hasDstIndex && !config.hasSrcIndex;
    const uint32_t copied = reuse ? 0 : value_bytes + (config.hasSrcIndex ? ge::GetSizeByDataType(index_type) : 0);
    const uint32_t each = value_bytes == 1 ? 7 - 2 * makes_indices : 7 + copied + 4 * makes_indices;
    most = least = config.type == SortType::MERGE_SORT ? 8 * count : 512 + each * bn3dlab::host::round_up(count, 32);
}

}  // namespace AscendC
