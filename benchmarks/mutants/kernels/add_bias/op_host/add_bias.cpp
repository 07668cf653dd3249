// The definition, shapes and tiling of AddBias.
#include <algorithm>

#include "../op_kernel/add_bias_tiling.h"
#include "register/op_def_registry.h"
#include "tiling/platform/platform_ascendc.h"

static ge::graphStatus Tile(gert::TilingContext* context) {
    const gert::Shape& x = context->GetInputShape(0)->GetStorageShape();
    if (x.GetDimNum() == 0 || x.GetShapeSize() == 0) return ge::GRAPH_FAILED;
    const int64_t columns = x.GetDim(x.GetDimNum() - 1), rows = x.GetShapeSize() / columns;
    const gert::StorageShape* bias = context->GetOptionalInputShape(1);
    if (bias != nullptr && bias->GetStorageShape().GetShapeSize() != columns) return ge::GRAPH_FAILED;

    const platform_ascendc::PlatformAscendC platform(context->GetPlatformInfo());
    uint64_t ub = 0;
    platform.GetCoreMemSize(platform_ascendc::CoreMemType::UB, ub);
    const int64_t cores = platform.GetCoreNumAiv(), pitch = (columns + 7) / 8 * 8;
    // A register load may run 256 bytes past the last row.
    const int64_t rowsInUb = (static_cast<int64_t>(ub) - 256) / (pitch * 4);
    const int64_t tileRows = (rowsInUb - 1) / 4;
    if (tileRows < 1) return ge::GRAPH_FAILED;

    AddBiasTiling* t = context->GetTilingData<AddBiasTiling>();
    t->coreRows = (rows + cores - 1) / cores;
    const int64_t used = (rows + t->coreRows - 1) / t->coreRows;
    t->lastCoreRows = rows - (used - 1) * t->coreRows;
    t->columns = columns;
    t->pitch = pitch;
    t->tileRows = std::min(tileRows, t->coreRows);
    t->hasBias = bias != nullptr;
    context->SetBlockDim(used);
    context->GetWorkspaceSizes(1)[0] = 0;
    return ge::GRAPH_SUCCESS;
}

static ge::graphStatus SameShape(gert::InferShapeContext* context) {
    *context->GetOutputShape(0) = *context->GetInputShape(0);
    return ge::GRAPH_SUCCESS;
}

namespace ops {

class AddBias : public OpDef {
public:
    explicit AddBias(const char* name) : OpDef(name) {
        Input("x").ParamType(REQUIRED).DataType({ge::DT_FLOAT}).Format({ge::FORMAT_ND});
        Input("bias").ParamType(OPTIONAL).DataType({ge::DT_FLOAT}).Format({ge::FORMAT_ND});
        Output("y").ParamType(REQUIRED).DataType({ge::DT_FLOAT}).Format({ge::FORMAT_ND});
        SetInferShape(SameShape);
        AICore().SetTiling(Tile).AddConfig("ascend950");
    }
};
OP_ADD(AddBias);

}  // namespace ops
