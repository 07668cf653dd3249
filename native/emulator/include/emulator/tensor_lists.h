// A list of tensors in GM: the offset of its pointers, then each tensor's rank, index and shape, then the pointers.
#pragma once
#include "tensors.h"

namespace AscendC {

template <class T>
class TensorDesc {
public:
    void SetShapeAddr(uint64_t* shape) { shape_ = shape; }
    uint64_t GetDim() const { return rank_; }
    uint64_t GetIndex() const { return index_; }
    uint64_t GetShape(uint32_t axis) const { return shape_[axis]; }
    T* GetDataPtr() const { return data_; }

private:
    friend class ListTensorDesc;
    uint64_t rank_ = 0, index_ = 0, *shape_ = nullptr;
    T* data_ = nullptr;
};

class ListTensorDesc {
public:
    ListTensorDesc() = default;
    ListTensorDesc(void* list, uint32_t = 0, uint32_t = 0) { Init(list); }
    void Init(void* list, uint32_t = 0, uint32_t = 0) { words_ = static_cast<const uint64_t*>(list); }

    // Every tensor's entry is as long as the first one's.
    uint32_t GetSize() const { return static_cast<uint32_t>((words_[0] / 8 - 1) / entry_words()); }

    template <class T>
    T* GetDataPtr(uint32_t index) const {
        return reinterpret_cast<T*>(words_[words_[0] / 8 + index]);
    }

    template <class T>
    void GetDesc(TensorDesc<T>& desc, uint32_t index) const {
        const uint64_t* entry = words_ + 1 + index * entry_words();
        desc.rank_ = entry[0] & 0xffffffff;
        desc.index_ = entry[0] >> 32;
        desc.data_ = GetDataPtr<T>(index);
        for (uint64_t axis = 0; desc.shape_ && axis < desc.rank_; ++axis) desc.shape_[axis] = entry[1 + axis];
    }

private:
    // A scalar takes as much room as a tensor of rank 1.
    uint64_t entry_words() const { return words_[1] & 0xffffffff ? 1 + (words_[1] & 0xffffffff) : 2; }

    const uint64_t* words_ = nullptr;
};

}  // namespace AscendC
