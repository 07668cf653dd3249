// Ops::Base's helpers for the platform, shapes, constant inputs and the usual kinds of inference.
#pragma once
#include "math.h"

namespace Ops::Base {

using AnyContext = const gert::ExtendedKernelContext*;
inline platform_ascendc::PlatformAscendC Platform_() { return platform_ascendc::PlatformAscendC(nullptr); }

inline uint32_t GetAivCoreNum(AnyContext) { return Platform_().GetCoreNumAiv(); }
inline uint32_t GetAicCoreNum(AnyContext) { return Platform_().GetCoreNumAic(); }
inline uint32_t GetWorkspaceSize(AnyContext) { return Platform_().GetLibApiWorkSpaceSize(); }
inline uint32_t GetUbSize(AnyContext) {
    uint64_t bytes;
    Platform_().GetCoreMemSize(platform_ascendc::CoreMemType::UB, bytes);
    return bytes;
}
// The vendor's are the same for every chip. A kernel's header that the tiling includes calls them with no context.
#define BN3DLAB_FIGURE(Name, value)                          \
    template <class Context = void>                          \
    constexpr uint32_t Get##Name(const Context* = nullptr) { \
        return value;                                        \
    }                                                        \
    constexpr uint32_t Get##Name(std::nullptr_t) { return value; }
BN3DLAB_FIGURE(UbBlockSize, 32)
BN3DLAB_FIGURE(VRegSize, 256)
BN3DLAB_FIGURE(CacheLineSize, 256)
BN3DLAB_FIGURE(SectorCacheLineSize, 128)
BN3DLAB_FIGURE(NddmaDcacheSize, 8192)
BN3DLAB_FIGURE(SimtMaxThreadNum, 2048)
BN3DLAB_FIGURE(SimtMaxDCacheSize, 128 << 10)
#undef BN3DLAB_FIGURE
inline bool IsRegbaseSocVersion(AnyContext) { return Platform_().GetCurNpuArch() == NpuArch::DAV_3510; }

// A template, so that it gives way to the one that atvoss or a project defines.
template <class = void>
const gert::Shape& EnsureNotScalar(const gert::Shape& shape) {
    static const gert::Shape one{1};
    return shape.IsScalar() ? one : shape;
}

inline bool IsUnknownRank(const gert::Shape& shape) { return shape == gert::Shape{ge::UNKNOWN_DIM_NUM}; }
inline void SetUnknownRank(gert::Shape& shape) { shape = {ge::UNKNOWN_DIM_NUM}; }
inline bool IsUnknownShape(const gert::Shape& shape) {
    for (size_t axis = 0; axis < shape.GetDimNum(); ++axis) {
        if (shape[axis] == ge::UNKNOWN_DIM) return true;
    }
    return false;
}
inline void SetUnknownShape(int64_t rank, gert::Shape& shape) {
    shape.SetScalar();
    while (rank-- > 0) shape.AppendDim(ge::UNKNOWN_DIM);
}

template <class Rank, class Axis>
bool CheckAxisBounds(Rank rank, Axis axis) {
    const int64_t count = rank, index = axis;
    return count ? -count <= index && index < count : index == 0;
}

inline bool Integers_(const gert::Tensor* tensor, std::vector<int64_t>& values) {
    if (!tensor || !tensor->GetAddr()) return false;
    for (int64_t index = 0; index < tensor->GetShapeSize(); ++index) {
        switch (tensor->GetDataType()) {
            case ge::DT_INT32: values.push_back(tensor->GetData<int32_t>()[index]); break;
            case ge::DT_UINT32: values.push_back(tensor->GetData<uint32_t>()[index]); break;
            case ge::DT_INT64:
            case ge::DT_UINT64: values.push_back(tensor->GetData<int64_t>()[index]); break;
            default: return false;
        }
    }
    return true;
}

template <class Context, class T>
bool GetConstInt(const Context* context, int64_t input, T& value) {
    std::vector<int64_t> values;
    if (!Integers_(context->GetInputTensor(input), values) || values.empty()) return false;
    value = static_cast<T>(values[0]);
    return true;
}

template <class T>
bool GetValueToShape(const gert::Tensor* tensor, gert::Shape& shape) {
    if (!tensor->GetAddr()) return false;
    shape.SetScalar();
    for (int64_t index = 0; index < tensor->GetShapeSize(); ++index) shape.AppendDim(tensor->GetData<T>()[index]);
    return true;
}

template <class Context>
bool GetConstIntToShape(const Context* context, int64_t input, gert::Shape& shape) {
    std::vector<int64_t> values;
    if (!Integers_(context->GetInputTensor(input), values)) return false;
    shape.SetScalar();
    for (int64_t value : values) shape.AppendDim(value);
    return true;
}

inline bool BroadcastShape(const gert::Shape* a, const gert::Shape* b, gert::Shape* result) {
    if (a->GetDimNum() < b->GetDimNum()) std::swap(a, b);
    gert::Shape both = *a;
    for (size_t axis = 0, skipped = a->GetDimNum() - b->GetDimNum(); axis < b->GetDimNum(); ++axis) {
        int64_t& size = both[skipped + axis];
        if (size == 1) size = (*b)[axis];
        OP_CHECK_IF((*b)[axis] != 1 && (*b)[axis] != size,
                    BN3DLAB_EXPLAIN("$ and $ do not broadcast", ToString(*a), ToString(*b)), return false);
    }
    *result = both;
    return true;
}

inline bool BroadcastShape(const std::vector<const gert::Shape*>& shapes, gert::Shape* result) {
    gert::Shape all;
    for (const gert::Shape* shape : shapes) {
        if (!shape || !BroadcastShape(&all, shape, &all)) return false;
    }
    *result = all;
    return !shapes.empty();
}

inline ge::graphStatus InferShape4Broadcast(gert::InferShapeContext* context, size_t inputs) {
    std::vector<const gert::Shape*> shapes;
    for (size_t index = 0; index < inputs; ++index) shapes.push_back(context->GetInputShape(index));
    return BroadcastShape(shapes, context->GetOutputShape(0)) ? ge::GRAPH_SUCCESS : ge::GRAPH_FAILED;
}

inline ge::graphStatus InferShape4Broadcast(gert::InferShapeContext* context) {
    return InferShape4Broadcast(context, 2);
}
inline ge::graphStatus InferShape4Elewise(gert::InferShapeContext* context) { return InferShape4Broadcast(context, 1); }

template <class T>
ge::graphStatus Reduced_(const gert::Shape& x, const T* axes, int32_t count, bool keep, gert::Shape* result) {
    const int64_t rank = x.GetDimNum();
    bool reduced[gert::Shape::kMaxDimNum] = {};
    for (int32_t index = 0; index < count; ++index) {
        const int64_t axis = axes[index];
        OP_CHECK_IF(!CheckAxisBounds(rank ? rank : 1, axis), BN3DLAB_EXPLAIN("there is no axis $", axis),
                    return ge::GRAPH_FAILED);
        if (rank) reduced[(axis + rank) % rank] = true;
    }
    gert::Shape left;
    for (int64_t axis = 0; axis < rank; ++axis) {
        if (keep || !reduced[axis]) left.AppendDim(reduced[axis] ? 1 : x[axis]);
    }
    *result = left;
    return ge::GRAPH_SUCCESS;
}

template <class T>
ge::graphStatus ReduceDimsWithKeepDims(const gert::Shape* x, const T* axes, int32_t count, gert::Shape* result) {
    return Reduced_(*x, axes, count, true, result);
}

template <class T>
ge::graphStatus ReduceDimsWithoutKeepDims(const gert::Shape* x, const T* axes, int32_t count, gert::Shape* result) {
    return Reduced_(*x, axes, count, false, result);
}

template <class T>
ge::graphStatus ReduceDims(const gert::Shape* x, const gert::Tensor* axes, int32_t count, bool keep,
                           gert::Shape* result) {
    return Reduced_(*x, axes->GetData<T>(), count, keep, result);
}

inline ge::graphStatus InferShape4Reduce(gert::InferShapeContext* context) {
    std::vector<int64_t> axes;
    const bool* keep = context->GetAttrs()->GetBool(0);
    if (!keep || !Integers_(context->GetInputTensor(1), axes)) return ge::GRAPH_FAILED;
    return Reduced_(*context->GetInputShape(0), axes.data(), axes.size(), *keep, context->GetOutputShape(0));
}

}  // namespace Ops::Base
