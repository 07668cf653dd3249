// The contexts of tiling and inference. A plain index counts the tensors that are present; a parameter's index (in the
// Required, Optional and Dynamic calls) counts the OpDef's entries.
#pragma once

namespace gert {

struct AnchorInstanceInfo {
    size_t GetInstanceStart() const { return start_; }
    size_t GetInstanceNum() const { return count_; }
    size_t start_, count_;
};

// All the inputs, or all the outputs.
struct Tensors {
    Tensor* At(size_t index) const;
    Tensor* At(size_t parameter, size_t instance) const;
    const AnchorInstanceInfo* Parameter(size_t parameter) const;
    Tensor* tensors;
    AnchorInstanceInfo* parameters;
    size_t count, parameter_count;
};

struct ComputeNodeInfo {
    const char* GetNodeType() const { return type_; }
    const char* GetNodeName() const { return type_; }
    size_t GetIrInputsNum() const { return inputs_.parameter_count; }
    size_t GetIrOutputsNum() const { return outputs_.parameter_count; }
    size_t GetInputsNum() const { return inputs_.count; }
    size_t GetOutputsNum() const { return outputs_.count; }
    const AnchorInstanceInfo* GetInputInstanceInfo(size_t parameter) const { return inputs_.Parameter(parameter); }
    const AnchorInstanceInfo* GetOutputInstanceInfo(size_t parameter) const { return outputs_.Parameter(parameter); }
    const CompileTimeTensorDesc* GetInputTdInfo(size_t index) const { return Desc(inputs_.At(index)); }
    const CompileTimeTensorDesc* GetOutputTdInfo(size_t index) const { return Desc(outputs_.At(index)); }
    CompileTimeTensorDesc* MutableOutputTdInfo(size_t index) const { return Desc(outputs_.At(index)); }
    const RuntimeAttrs* GetAttrs() const { return &attrs_; }
    static CompileTimeTensorDesc* Desc(Tensor* tensor) { return tensor ? &tensor->desc_ : nullptr; }

    const char* type_;
    Tensors inputs_, outputs_;
    RuntimeAttrs attrs_;
};

// The four ways to name an input.
#define BN3DLAB_INPUT_GETTERS(What, Result, from)                                                         \
    Result GetInput##What(size_t index) const { return from(node_->inputs_.At(index)); }                  \
    Result GetDynamicInput##What(size_t parameter, size_t instance) const {                               \
        return from(node_->inputs_.At(parameter, instance));                                              \
    }                                                                                                     \
    Result GetOptionalInput##What(size_t parameter) const { return GetDynamicInput##What(parameter, 0); } \
    Result GetRequiredInput##What(size_t parameter) const { return GetDynamicInput##What(parameter, 0); }

struct ExtendedKernelContext {
    BN3DLAB_INPUT_GETTERS(Desc, const CompileTimeTensorDesc*, ComputeNodeInfo::Desc)
    BN3DLAB_INPUT_GETTERS(Tensor, const Tensor*, )
    const CompileTimeTensorDesc* GetOutputDesc(size_t index) const { return node_->GetOutputTdInfo(index); }
    const AnchorInstanceInfo* GetIrInputInstanceInfo(size_t index) const { return node_->GetInputInstanceInfo(index); }
    const AnchorInstanceInfo* GetIrOutputInstanceInfo(size_t index) const {
        return node_->GetOutputInstanceInfo(index);
    }
    size_t GetComputeNodeInputNum() const { return node_->GetInputsNum(); }
    size_t GetComputeNodeOutputNum() const { return node_->GetOutputsNum(); }
    const RuntimeAttrs* GetAttrs() const { return node_->GetAttrs(); }
    const char* GetNodeType() const { return node_->type_; }
    const char* GetNodeName() const { return node_->type_; }
    const ComputeNodeInfo* GetComputeNodeInfo() const { return node_; }
    fe::PlatFormInfos* GetPlatformInfo() const;

    ComputeNodeInfo* node_;
};

struct InferShapeContext : ExtendedKernelContext {
    static Shape* Origin(Tensor* tensor) { return tensor ? &tensor->shape_.MutableOriginShape() : nullptr; }
    BN3DLAB_INPUT_GETTERS(Shape, const Shape*, Origin)
    Shape* GetOutputShape(size_t index) const { return Origin(node_->outputs_.At(index)); }
};

struct InferDataTypeContext : ExtendedKernelContext {
    static ge::DataType Type(const Tensor* tensor) { return tensor ? tensor->GetDataType() : ge::DT_UNDEFINED; }
    BN3DLAB_INPUT_GETTERS(DataType, ge::DataType, Type)
    ge::DataType GetOutputDataType(size_t index) const { return Type(node_->outputs_.At(index)); }
    ge::graphStatus SetOutputDataType(size_t index, ge::DataType type);
};

// Declared only: every shape here is known.
struct InferShapeRangeContext : ExtendedKernelContext {
    const Range<Shape>* GetInputShapeRange(size_t index) const;
    const Range<Shape>* GetOptionalInputShapeRange(size_t parameter) const;
    const Range<Shape>* GetRequiredInputShapeRange(size_t parameter) const;
    const Range<Shape>* GetDynamicInputShapeRange(size_t parameter, size_t instance) const;
    const TensorRange* GetInputTensorRange(size_t index) const;
    Range<Shape>* GetOutputShapeRange(size_t index);
};

struct TilingParseContext : ExtendedKernelContext {
    const char* GetCompiledJson() const { return "{}"; }  // only TBE operators have more
    template <class T>
    T* GetCompiledInfo() const {
        return static_cast<T*>(compile_info_);
    }
    void* compile_info_;
};

struct TilingData {
    size_t GetCapacity() const { return sizeof(bytes_); }
    size_t GetDataSize() const { return size_; }
    void SetDataSize(size_t size) { size_ = size; }
    void* GetData() { return bytes_; }
    const void* GetData() const { return bytes_; }
    template <class T>
    ge::graphStatus Append(const T* items, size_t count) {
        if (count > (GetCapacity() - size_) / sizeof(T)) return ge::GRAPH_FAILED;
        memcpy(bytes_ + size_, items, count * sizeof(T));
        size_ += count * sizeof(T);
        return ge::GRAPH_SUCCESS;
    }
    template <class T>
    ge::graphStatus Append(const T& item) {
        return Append(&item, 1);
    }
    template <class T>
    TilingData& operator<<(const T& item) {
        Append(item);
        return *this;
    }

    size_t size_;
    alignas(64) uint8_t bytes_[256 << 10];
};

struct Dim3 {
    Dim3(uint32_t x = 1, uint32_t y = 1, uint32_t z = 1) : x(x), y(y), z(z) {}
    uint32_t x, y, z;
};

#define BN3DLAB_SETTING(Name, Type, member) \
    ge::graphStatus Set##Name(Type value) { \
        member = value;                     \
        return ge::GRAPH_SUCCESS;           \
    }                                       \
    Type Get##Name() const { return member; }

struct TilingContext : ExtendedKernelContext {
    static const StorageShape* Shapes(const Tensor* tensor) { return tensor ? &tensor->shape_ : nullptr; }
    BN3DLAB_INPUT_GETTERS(Shape, const StorageShape*, Shapes)
    const StorageShape* GetOutputShape(size_t index) const { return Shapes(node_->outputs_.At(index)); }

    // Every tensor is contiguous.
    BN3DLAB_INPUT_GETTERS(Stride, const Stride*, [](Tensor*) { return nullptr; })
    BN3DLAB_INPUT_GETTERS(Offset, int64_t, [](Tensor*) { return 0; })
    const Stride* GetOutputStride(size_t) const { return nullptr; }
    bool InputIsView(size_t) const { return false; }
    bool OptionalInputIsView(size_t) const { return false; }
    bool RequiredInputIsView(size_t) const { return false; }
    bool DynamicInputIsView(size_t, size_t) const { return false; }
    bool OutputIsView(size_t) const { return false; }

    BN3DLAB_SETTING(TilingKey, uint64_t, key_)
    BN3DLAB_SETTING(BlockDim, uint32_t, blocks_)
    BN3DLAB_SETTING(SimdNumBlocks, uint32_t, blocks_)
    BN3DLAB_SETTING(AicpuBlockDim, uint32_t, aicpu_blocks_)
    BN3DLAB_SETTING(ScheduleMode, uint32_t, schedule_mode_)
    BN3DLAB_SETTING(LocalMemorySize, uint32_t, local_memory_)
    BN3DLAB_SETTING(DynUBufSize, uint32_t, local_memory_)
    BN3DLAB_SETTING(TilingCond, int32_t, condition_)
    BN3DLAB_SETTING(NeedAtomic, bool, atomic_)
    bool NeedAtomic() const { return atomic_; }
    int32_t GetDeterministic() const;
    int32_t GetDeterministicLevel() const { return GetDeterministic(); }

    const void* GetCompileInfo() const { return compile_info_; }
    template <class T>
    const T* GetCompileInfo() const {
        return static_cast<const T*>(compile_info_);
    }
    TilingData* GetRawTilingData() { return &data_; }
    template <class T>
    T* GetTilingData() {
        if (sizeof(T) > data_.GetCapacity()) return nullptr;
        data_.SetDataSize(sizeof(T));
        return static_cast<T*>(data_.GetData());
    }
    size_t* GetWorkspaceSizes(size_t count) {
        if (count > std::size(workspaces_)) return nullptr;
        workspace_count_ = count;
        return workspaces_;
    }
    size_t GetWorkspaceNum() const { return workspace_count_; }

    const void* compile_info_;
    uint64_t key_;
    uint32_t blocks_, aicpu_blocks_, schedule_mode_, local_memory_;
    int32_t condition_;
    bool atomic_;
    size_t workspace_count_, workspaces_[16];
    TilingData data_;
};

#undef BN3DLAB_SETTING
#undef BN3DLAB_INPUT_GETTERS

}  // namespace gert
