// The plain functions among atvoss's host headers, which kernels that do not use atvoss tile with too.
#pragma once
#include "opbase.h"

namespace Ops::Base {
using namespace optiling;

constexpr uint64_t OP_KEY_OFFSET = 100000000000000;
constexpr int64_t BITS_NUM = 8;
enum class BITS_SIZE { BITS1_SIZE = 1, BITS8_SIZE = 8, BITS16_SIZE = 16, BITS32_SIZE = 32, BITS64_SIZE = 64 };

struct ComputeParams {
    int64_t maxDtypeBits, minDtypeBits;
    std::vector<int64_t> extraSize, bufferDivisor;  // the bytes of UB that are fixed, and the bits for each element
};

struct ElewiseTilingParams {
    int64_t coreNum;
    gert::Shape shape;
    int64_t ubSize;
    std::map<uint64_t, ComputeParams> computeMap;
};

struct ElewiseTilingData {
    uint64_t innerKey;
    int64_t dim0, ubFormer, blockFormer, blockNum, coreNum;
    int64_t ubLoopOfFormerBlock, ubLoopOfTailBlock, ubTailOfFormerBlock, ubTailOfTailBlock, elemNum;
};

struct ElewiseCompileInfo {
    uint64_t coreNum = 0, ubSize = 0;
};

struct BroadcastCompileInfo {
    bool isAscendC = false;
    uint64_t coreNum = 0, ubSize = 0;
};

// A core gets at least 4 KiB and a multiple of 512 elements; a piece fills UB with whole registers.
inline ge::graphStatus ElewiseTiling(const ElewiseTilingParams& params, ElewiseTilingData& data) {
    const int64_t count = params.shape.GetShapeSize();
    OP_CHECK_IF(count <= 0 || !params.coreNum || !params.computeMap.count(0),
                D_OP_LOGE(, "ElewiseTiling needs elements, cores and compute parameters"), return ge::GRAPH_FAILED);
    const ComputeParams& compute = params.computeMap.at(0);
    const int64_t fitting = (params.ubSize - compute.extraSize[0]) * 8 / compute.bufferDivisor[0];
    const int64_t piece = FloorAlign(fitting, 256 * 8 / compute.minDtypeBits);
    OP_CHECK_IF(piece <= 0, D_OP_LOGE(, "ElewiseTiling finds no room in UB"), return ge::GRAPH_FAILED);
    const int64_t cores = std::min(CeilDiv<int64_t>(count * compute.minDtypeBits, 4096 * 8), params.coreNum);
    const int64_t share = CeilAlign<int64_t>(CeilDiv(count, cores), 512), last = (count - 1) % share + 1;
    data.innerKey = 100;
    data.dim0 = count;
    data.ubFormer = data.elemNum = piece;
    data.blockFormer = share;
    data.blockNum = CeilDiv(count, share);
    data.coreNum = cores;
    data.ubLoopOfFormerBlock = CeilDiv(share, piece);
    data.ubLoopOfTailBlock = CeilDiv(last, piece);
    data.ubTailOfFormerBlock = (share - 1) % piece + 1;
    data.ubTailOfTailBlock = (last - 1) % piece + 1;
    return ge::GRAPH_SUCCESS;
}

inline bool IsSameElewiseShape(const gert::Shape& a, const gert::Shape& b) {
    return a.GetShapeSize() == 1 || b.GetShapeSize() == 1 || a == b;
}

// Merges neighbouring axes along which the same inputs are broadcast. The output's row comes last.
inline ge::graphStatus DimensionCollapse(const std::vector<gert::Shape>& inputs, const gert::Shape& output,
                                         std::vector<std::vector<int64_t>>& dims,
                                         std::vector<std::vector<int64_t>>& strides) {
    const size_t rank = output.GetDimNum();
    std::vector<bool> previous;
    std::vector<std::vector<int64_t>> merged(inputs.size() + 1);
    for (size_t axis = 0; axis < rank; ++axis) {
        std::vector<int64_t> sizes;
        std::vector<bool> ones;
        for (const gert::Shape& input : inputs) {
            const size_t lacking = rank - input.GetDimNum();
            const int64_t size = axis < lacking ? 1 : input[axis - lacking];
            OP_CHECK_IF(input.GetDimNum() > rank || size <= 0 || (size != 1 && size != output[axis]),
                        BN3DLAB_EXPLAIN("$ does not broadcast to $", ToString(input), ToString(output)),
                        return ge::GRAPH_FAILED);
            sizes.push_back(size);
            ones.push_back(size == 1);
        }
        sizes.push_back(output[axis]);
        if (axis && output[axis] == 1) continue;
        const bool joins = axis && (ones == previous || merged.back().back() == 1);
        for (size_t row = 0; row < sizes.size(); ++row) {
            if (!joins) merged[row].push_back(1);
            merged[row].back() *= sizes[row];
        }
        previous = ones;
    }
    for (const auto& row : merged) {
        dims.push_back(row);
        strides.emplace_back(row.size());
        for (int64_t axis = row.size() - 1, step = 1; axis >= 0; step *= row[axis--]) {
            strides.back()[axis] = row[axis] == merged.back()[axis] ? step : 0;
        }
    }
    return ge::GRAPH_SUCCESS;
}

}  // namespace Ops::Base
