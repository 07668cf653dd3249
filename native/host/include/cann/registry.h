// IMPL_OP and its kin, which name an operator's functions.
#pragma once

#define BN3DLAB_JOIN_NOW(a, b) a##b
#define BN3DLAB_JOIN(a, b) BN3DLAB_JOIN_NOW(a, b)
#define BN3DLAB_UNIQUE BN3DLAB_JOIN(bn3dlab_registered_, __COUNTER__)
// A setting that only graph mode or the generated aclnn call reads.
#define BN3DLAB_IGNORED(Name) \
    template <class... Any>   \
    auto& Name(Any&&...) {    \
        return *this;         \
    }

namespace gert {

enum class TilingPlacement { TILING_ON_HOST, TILING_ON_AICPU };

// Several files may add to one operator. The first to name a function keeps it.
class OpImplRegisterV2 {
public:
    using TilingKernelFunc = ge::graphStatus (*)(TilingContext*);
    using TilingParseFunc = ge::graphStatus (*)(TilingParseContext*);
    using InferShapeKernelFunc = ge::graphStatus (*)(InferShapeContext*);
    using InferDataTypeKernelFunc = ge::graphStatus (*)(InferDataTypeContext*);
    using Indices = std::initializer_list<int32_t>;

    static OpImplRegisterV2& Of(const char* op_type);
    OpImplRegisterV2& Tiling(TilingKernelFunc function, size_t = 0) { return Keep(tiling_, function); }
    OpImplRegisterV2& InferShape(InferShapeKernelFunc function) { return Keep(infer_shape_, function); }
    OpImplRegisterV2& InferDataType(InferDataTypeKernelFunc function) { return Keep(infer_dtype_, function); }
    OpImplRegisterV2& InferOutDataTypeSameWithFirstInput();
    template <class CompileInfo>
    OpImplRegisterV2& TilingParse(TilingParseFunc function) {
        Keep(new_compile_info_, +[]() -> void* { return new CompileInfo(); });
        return Keep(parse_, function);
    }
    OpImplRegisterV2& InputsDataDependency(Indices inputs);
    OpImplRegisterV2& TilingInputsDataDependency(Indices inputs, std::initializer_list<TilingPlacement> = {}) {
        return InputsDataDependency(inputs);
    }
    OpImplRegisterV2& OutputShapeDependOnCompute(Indices) { return *this; }
    OpImplRegisterV2& HostInputs(Indices) { return *this; }
    OpImplRegisterV2& NullableOutputs(Indices) { return *this; }
    // These follow the OpDef's attributes.
    template <class Value>
    OpImplRegisterV2& PrivateAttr(const char*, Value value) {
        if constexpr (std::is_same_v<Value, const char*>) {
            private_attrs_.push_back(value);
        } else if constexpr (std::is_arithmetic_v<Value>) {
            private_attrs_.push_back(new Value[8]{value});
        } else {
            const auto* kept = new Value(value);
            private_attrs_.push_back(new ContinuousVector{kept->size(), kept->data()});
        }
        return *this;
    }
    BN3DLAB_IGNORED(InferShapeRange)
    BN3DLAB_IGNORED(InferFormat)
    BN3DLAB_IGNORED(GenSimplifiedKey)
    BN3DLAB_IGNORED(CheckSupport)
    BN3DLAB_IGNORED(OpSelectFormat)
    BN3DLAB_IGNORED(ExceptionDumpParseFunc)

    TilingKernelFunc tiling_ = nullptr;
    TilingParseFunc parse_ = nullptr;
    void* (*new_compile_info_)() = nullptr;
    InferShapeKernelFunc infer_shape_ = nullptr;
    InferDataTypeKernelFunc infer_dtype_ = nullptr;
    std::vector<int32_t> by_value_;
    std::vector<const void*> private_attrs_;

private:
    template <class Function>
    OpImplRegisterV2& Keep(Function& slot, Function function) {
        if (!slot) slot = function;
        return *this;
    }
};

}  // namespace gert

#define IMPL_OP(op_type) static auto& BN3DLAB_UNIQUE = ::gert::OpImplRegisterV2::Of(#op_type)
#define IMPL_OP_OPTILING(op_type) IMPL_OP(op_type)
#define IMPL_OP_INFERSHAPE(op_type) IMPL_OP(op_type)
