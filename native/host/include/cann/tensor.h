// Shapes, tensors and attributes, as a context hands them out.
#pragma once

namespace gert {

struct Shape {
    static constexpr size_t kMaxDimNum = 25;
    static constexpr int64_t kInvalidDimValue = std::numeric_limits<int64_t>::min();

    Shape() {}
    Shape(const std::initializer_list<int64_t>& dims) {
        for (int64_t dim : dims) AppendDim(dim);
    }
    bool operator==(const Shape& other) const {
        return rank_ == other.rank_ && !memcmp(dims_, other.dims_, rank_ * sizeof(int64_t));
    }
    bool operator!=(const Shape& other) const { return !(*this == other); }
    const int64_t& operator[](size_t axis) const { return dims_[axis]; }
    int64_t& operator[](size_t axis) { return dims_[axis]; }
    int64_t GetShapeSize() const;
    bool IsScalar() const { return rank_ == 0; }
    void SetScalar() { rank_ = 0; }
    size_t GetDimNum() const { return rank_; }
    void SetDimNum(size_t rank) { rank_ = rank; }
    int64_t GetDim(size_t axis) const { return axis < kMaxDimNum ? dims_[axis] : kInvalidDimValue; }
    // CANN's raises the rank to `axis`, not to one more.
    void SetDim(size_t axis, int64_t size) {
        if (axis >= kMaxDimNum) return;
        dims_[axis] = size;
        if (rank_ < axis) rank_ = axis;
    }
    Shape& AppendDim(int64_t size) {
        if (rank_ < kMaxDimNum) dims_[rank_++] = size;
        return *this;
    }

private:
    size_t rank_ = 0;
    int64_t dims_[kMaxDimNum] = {};
};

struct Stride : Shape {
    int64_t GetStride(size_t axis) const { return GetDim(axis); }
    void SetStride(size_t axis, int64_t step) { SetDim(axis, step); }
    void AppendStride(int64_t step) { AppendDim(step); }
};

struct StorageShape {
    StorageShape() {}
    StorageShape(const std::initializer_list<int64_t>& origin, const std::initializer_list<int64_t>& storage)
        : origin_(origin), storage_(storage) {}
    const Shape& GetOriginShape() const { return origin_; }
    const Shape& GetStorageShape() const { return storage_; }
    const Shape& GetShape() const { return origin_; }
    Shape& MutableOriginShape() { return origin_; }
    Shape& MutableStorageShape() { return storage_; }
    Shape& MutableShape() { return origin_; }
    bool operator==(const StorageShape& other) const { return origin_ == other.origin_ && storage_ == other.storage_; }
    bool operator!=(const StorageShape& other) const { return !(*this == other); }

private:
    Shape origin_, storage_;
};

struct ExpandDimsType {};
enum TensorPlacement { kOnDeviceHbm, kOnHost, kFollowing };

struct StorageFormat {
    StorageFormat() {}
    StorageFormat(ge::Format origin, ge::Format storage, ExpandDimsType) : origin_(origin), storage_(storage) {}
    ge::Format GetOriginFormat() const { return origin_; }
    ge::Format GetStorageFormat() const { return storage_; }
    ge::Format origin_ = ge::FORMAT_ND, storage_ = ge::FORMAT_ND;
};

struct CompileTimeTensorDesc {
    ge::DataType GetDataType() const { return dtype_; }
    const StorageFormat& GetFormat() const { return format_; }
    ge::Format GetOriginFormat() const { return format_.origin_; }
    ge::Format GetStorageFormat() const { return format_.storage_; }
    void SetDataType(ge::DataType type) { dtype_ = type; }
    bool IsExist() const { return dtype_ != ge::DT_UNDEFINED; }
    ge::DataType dtype_ = ge::DT_UNDEFINED;
    StorageFormat format_;
};

struct Tensor {
    Tensor() {}
    Tensor(const StorageShape& shape, const StorageFormat& format, TensorPlacement, ge::DataType type, const void* data)
        : shape_(shape), desc_{type, format}, data_(data) {}
    const StorageShape& GetShape() const { return shape_; }
    const Shape& GetOriginShape() const { return shape_.GetOriginShape(); }
    const Shape& GetStorageShape() const { return shape_.GetStorageShape(); }
    int64_t GetShapeSize() const { return GetStorageShape().GetShapeSize(); }
    size_t GetSize() const { return ge::GetSizeInBytes(GetShapeSize(), GetDataType()); }
    ge::DataType GetDataType() const { return desc_.dtype_; }
    const StorageFormat& GetFormat() const { return desc_.format_; }
    ge::Format GetOriginFormat() const { return desc_.GetOriginFormat(); }
    ge::Format GetStorageFormat() const { return desc_.GetStorageFormat(); }
    const void* GetAddr() const { return data_; }
    template <class T>
    const T* GetData() const {
        return static_cast<const T*>(data_);
    }

    StorageShape shape_;  // first, since projects cast between a tensor and its shape
    CompileTimeTensorDesc desc_;
    const void* data_ = nullptr;
};

template <class T>
struct Range {
    Range(T* min = nullptr, T* max = nullptr) : min_(min), max_(max) {}
    T* GetMin() const { return min_; }
    T* GetMax() const { return max_; }
    void SetMin(T* min) { min_ = min; }
    void SetMax(T* max) { max_ = max; }
    T *min_, *max_;
};
using TensorRange = Range<Tensor>;

struct ContinuousVector {
    size_t GetSize() const { return size_; }
    size_t GetCapacity() const { return size_; }
    const void* GetData() const { return data_; }
    size_t size_;
    const void* data_;
};

template <class T>
struct TypedContinuousVector : ContinuousVector {
    const T* GetData() const { return static_cast<const T*>(data_); }
};

struct ContinuousVectorVector {
    size_t GetSize() const { return size_; }
    const ContinuousVector* Get(size_t index) const { return index < size_ ? rows_ + index : nullptr; }
    size_t size_;
    const ContinuousVector* rows_;
};

struct RuntimeAttrs {
    template <class T>
    const T* GetAttrPointer(size_t index) const {
        return static_cast<const T*>(At(index));
    }
    const int64_t* GetInt(size_t index) const { return GetAttrPointer<int64_t>(index); }
    const float* GetFloat(size_t index) const { return GetAttrPointer<float>(index); }
    const bool* GetBool(size_t index) const { return GetAttrPointer<bool>(index); }
    const char* GetStr(size_t index) const { return GetAttrPointer<char>(index); }
    auto GetListInt(size_t index) const { return GetAttrPointer<TypedContinuousVector<int64_t>>(index); }
    auto GetListFloat(size_t index) const { return GetAttrPointer<TypedContinuousVector<float>>(index); }
    auto GetListListInt(size_t index) const { return GetAttrPointer<ContinuousVectorVector>(index); }
    size_t GetAttrNum() const;
    const void* At(size_t index) const;
    std::vector<const void*> values_;
};

}  // namespace gert
