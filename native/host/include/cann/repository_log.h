// Helpers that the vendor's repositories keep in common/, for a project that was copied out of one.
#pragma once

// clang-format off
#define OP_TILING_CHECK OP_CHECK_IF
#define OP_CHECK OP_CHECK_IF
#define OPS_CHECK OP_CHECK_IF
#define OPS_ERR_IF(condition, log, leave) if (condition) { log; leave; }
#define OPS_CHECK_NULL_WITH_CONTEXT OP_CHECK_NULL_WITH_CONTEXT
#define OPS_LOG_D BN3DLAB_SILENT
#define OPS_LOG_I BN3DLAB_SILENT
#define OPS_LOG_W BN3DLAB_SILENT
#define OP_LOGW_IF BN3DLAB_SILENT
#define OPS_LOG_E D_OP_LOGE
#define VECTOR_INNER_ERR_REPORT_TILIING D_OP_LOGE
#define CUBE_INNER_ERR_REPORT D_OP_LOGE
#define OPS_REPORT_VECTOR_INNER_ERR D_OP_LOGE
#define OPS_REPORT_CUBE_INNER_ERR D_OP_LOGE
#define OP_LOGE_IF(condition, result, ...) OP_CHECK_IF(condition, D_OP_LOGE(__VA_ARGS__), return result)
#define OPS_LOG_E_IF_NULL(op, pointer, leave) OP_CHECK_IF(!(pointer), D_OP_LOGE(op, "%s is nullptr", #pointer), leave)
// clang-format on

inline std::string Shape2String(const gert::Shape& shape) { return Ops::Base::ToString(shape); }

namespace optiling {
template <class T>
T* GetCompileInfoPtr(gert::TilingParseContext* context) {
    return context->GetCompiledInfo<T>();
}
}  // namespace optiling
