#include "register/op_impl_registry.h"
#include "register/tilingdata_base.h"
#include "tiling/platform/platform_ascendc.h"

namespace optiling {
BEGIN_TILING_DATA_DEF(RowGainTilingData)
TILING_DATA_FIELD_DEF(uint32_t, columns);
TILING_DATA_FIELD_DEF(uint64_t, rows);
TILING_DATA_FIELD_DEF(uint32_t, tile);
TILING_DATA_FIELD_DEF(float, alpha);
END_TILING_DATA_DEF;
REGISTER_TILING_DATA_CLASS(RowGain, RowGainTilingData)

static ge::graphStatus Tile(gert::TilingContext* context) {
    platform_ascendc::PlatformAscendC platform(context->GetPlatformInfo());
    uint64_t ub = 0;
    platform.GetCoreMemSize(platform_ascendc::CoreMemType::UB, ub);
    const gert::Shape& shape = context->GetInputShape(0)->GetStorageShape();
    if (shape.GetDimNum() < 2) return ge::GRAPH_FAILED;
    const int64_t columns = shape.GetDim(shape.GetDimNum() - 1), rows = shape.GetShapeSize() / columns;
    RowGainTilingData tiling;
    tiling.set_columns(columns);
    tiling.set_rows(rows);
    tiling.set_tile(std::min<int64_t>(columns, ub / 4 / sizeof(float) / 64 * 64));
    tiling.set_alpha(*context->GetAttrs()->GetAttrPointer<float>(0));
    tiling.SaveToBuffer(context->GetRawTilingData()->GetData(), context->GetRawTilingData()->GetCapacity());
    context->GetRawTilingData()->SetDataSize(tiling.GetDataSize());
    context->SetBlockDim(std::max<int64_t>(1, std::min<int64_t>(rows, platform.GetCoreNumAiv())));
    context->SetTilingKey(context->GetOptionalInputDesc(2) ? 11 : 10);
    context->GetWorkspaceSizes(1)[0] = platform.GetLibApiWorkSpaceSize();
    return ge::GRAPH_SUCCESS;
}

IMPL_OP_OPTILING(RowGain).Tiling(Tile);
}  // namespace optiling
