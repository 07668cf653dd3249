// The definition, shapes and tiling of RmsNorm.
#include <algorithm>

#include "../op_kernel/rms_norm_tiling.h"
#include "register/op_def_registry.h"
#include "tiling/platform/platform_ascendc.h"

namespace {

constexpr uint64_t KEY_WHOLE = 10;
constexpr uint64_t KEY_SPLIT = 20;
constexpr uint64_t RESERVED_BYTES = 256;
constexpr uint64_t ALIGN_NUM = 64;

uint64_t CeilDiv(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

ge::graphStatus Tiling(gert::TilingContext* context) {
    const gert::Shape& x = context->GetInputShape(0)->GetStorageShape();
    const gert::Shape& gamma = context->GetInputShape(1)->GetStorageShape();
    const float epsilon = *context->GetAttrs()->GetAttrPointer<float>(0);
    if (x.GetDimNum() == 0 || gamma.GetDimNum() != 1 || epsilon <= 0) return ge::GRAPH_FAILED;
    if (x.GetShapeSize() == 0) return ge::GRAPH_FAILED;
    if (gamma.GetDim(0) != x.GetDim(x.GetDimNum() - 1)) return ge::GRAPH_FAILED;

    const platform_ascendc::PlatformAscendC platform(context->GetPlatformInfo());
    uint64_t ubSize = 0;
    platform.GetCoreMemSize(platform_ascendc::CoreMemType::UB, ubSize);
    const uint64_t typeSize = context->GetInputDesc(0)->GetDataType() == ge::DT_FLOAT ? 4 : 2;
    const uint64_t columnBytes = 2 * typeSize + 3 * sizeof(float);
    if (ubSize < RESERVED_BYTES + ALIGN_NUM * columnBytes) return ge::GRAPH_FAILED;
    const uint64_t maxColumns = (ubSize - RESERVED_BYTES) / columnBytes / ALIGN_NUM * ALIGN_NUM;

    RmsNormTilingData* tiling = context->GetTilingData<RmsNormTilingData>();
    tiling->colNum = gamma.GetDim(0);
    tiling->rowNum = x.GetShapeSize() / tiling->colNum;
    tiling->blockFactor = CeilDiv(tiling->rowNum, platform.GetCoreNumAiv());
    tiling->ubFactor = std::min(CeilDiv(tiling->colNum, ALIGN_NUM) * ALIGN_NUM, maxColumns);
    tiling->epsilon = epsilon;
    tiling->avgFactor = 1.0f / tiling->colNum;
    context->SetTilingKey(tiling->colNum <= maxColumns ? KEY_WHOLE : KEY_SPLIT);
    context->SetBlockDim(CeilDiv(tiling->rowNum, tiling->blockFactor));
    context->GetWorkspaceSizes(1)[0] = 0;
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& x = *context->GetInputShape(0);
    if (x.GetDimNum() == 0) return ge::GRAPH_FAILED;
    *context->GetOutputShape(0) = x;
    *context->GetOutputShape(1) = x;
    context->GetOutputShape(1)->SetDim(x.GetDimNum() - 1, 1);
    return ge::GRAPH_SUCCESS;
}

}  // namespace

namespace ops {

class RmsNorm : public OpDef {
public:
    explicit RmsNorm(const char* name) : OpDef(name) {
        const std::vector<ge::DataType> types{ge::DT_FLOAT16, ge::DT_FLOAT};
        const std::vector<ge::Format> formats{ge::FORMAT_ND, ge::FORMAT_ND};
        Input("x").ParamType(REQUIRED).DataType(types).Format(formats);
        Input("gamma").ParamType(REQUIRED).DataType(types).Format(formats);
        Output("y").ParamType(REQUIRED).DataType(types).Format(formats);
        Output("rstd").ParamType(REQUIRED).DataType({ge::DT_FLOAT, ge::DT_FLOAT}).Format(formats);
        Attr("epsilon").AttrType(OPTIONAL).Float(1e-6f);
        SetInferShape(::InferShape);
        AICore().SetTiling(Tiling).AddConfig("ascend910b");
    }
};
OP_ADD(RmsNorm);

}  // namespace ops
