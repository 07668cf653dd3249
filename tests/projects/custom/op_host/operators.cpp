// ShiftCustom: z = x + y + SHIFT. ListTotal: the sum of a list's vectors, which each core adds to a zeroed output.
#include "../op_kernel/tiling_data.h"
#include "register/op_def_registry.h"
#include "tiling/platform/platform_ascendc.h"

namespace optiling {
static ge::graphStatus TileShift(gert::TilingContext* context) {
    ShiftTiling* tiling = context->GetTilingData<ShiftTiling>();
    tiling->total = context->GetInputShape(0)->GetStorageShape().GetShapeSize();
    tiling->tileLength = 64;
    context->SetBlockDim(std::min(8u, platform_ascendc::PlatformAscendC(context->GetPlatformInfo()).GetCoreNumAiv()));
    context->GetWorkspaceSizes(1)[0] = 0;
    return tiling->total % 64 ? ge::GRAPH_FAILED : ge::GRAPH_SUCCESS;
}

static ge::graphStatus TileTotal(gert::TilingContext* context) {
    context->GetTilingData<ShiftTiling>()->total = 0;
    context->SetBlockDim(context->GetComputeNodeInfo()->GetInputsNum());
    context->GetWorkspaceSizes(1)[0] = (16 << 20) + 4096;
    return ge::GRAPH_SUCCESS;
}
}  // namespace optiling

namespace ops {
static ge::graphStatus LikeTheFirst(gert::InferShapeContext* context) {
    *context->GetOutputShape(0) = *context->GetInputShape(0);
    return ge::GRAPH_SUCCESS;
}

class ShiftCustom : public OpDef {
public:
    explicit ShiftCustom(const char* name) : OpDef(name) {
        Input("x").ParamType(REQUIRED).DataType({ge::DT_FLOAT}).Format({ge::FORMAT_ND});
        Input("y").ParamType(REQUIRED).DataType({ge::DT_FLOAT}).Format({ge::FORMAT_ND});
        Output("z").ParamType(REQUIRED).DataType({ge::DT_FLOAT}).Format({ge::FORMAT_ND});
        SetInferShape(LikeTheFirst);
        AICore().SetTiling(optiling::TileShift).AddConfig("ascend910b");
    }
};
OP_ADD(ShiftCustom);

class ListTotal : public OpDef {
public:
    explicit ListTotal(const char* name) : OpDef(name) {
        Input("xs").ParamType(DYNAMIC).DataType({ge::DT_FLOAT}).Format({ge::FORMAT_ND});
        Output("total").ParamType(REQUIRED).DataType({ge::DT_FLOAT}).Format({ge::FORMAT_ND}).InitValue(0);
        SetInferShape(LikeTheFirst);
        AICore().SetTiling(optiling::TileTotal).AddConfig("ascend950");
    }
};
OP_ADD(ListTotal);
}  // namespace ops
