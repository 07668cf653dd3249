// Reads a call's tensors: numpy's through the buffer protocol, torch's through DLPack.
// It takes only what a kernel can use as it is. Python deals with the rest, and words every refusal.
#pragma once
#include <stdint.h>
#include <sys/mman.h>

#include "python_abi.h"

namespace bn3dlab {

// DLPack's DLTensor, and its DLPackExchangeAPI of major version 1.
struct DLTensor {
    char* data;
    int32_t device_type, device_id;
    int32_t rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
};
struct DLPackExchange {
    uint32_t major, minor;
    void* unused[4];
    int (*view)(void* tensor, DLTensor*);
};
constexpr int32_t kDLCPU = 1;

// What bn3dlab/calls/plans.py tells of numpy and torch. Torch's are null until a call brings a tensor of its.
struct Libraries {
    PyObject *ndarray, *tensor, *parameter;
    PyCFunction is_neg, storage_offset;  // the C functions behind the methods, since every tensor needs them
    PyObject *to_dlpack, *increment_version;
    const DLPackExchange* exchange;  // null before torch 2.10
    PyObject *dtype_name, *requires_grad_name;
};

class Operands {
public:
    static constexpr int kMost = 32, kMostAxes = 8;

    // With `any_strides`, a torch tensor's strides are not tested but go into the key.
    Operands(const Libraries& libraries, bool any_strides) : with_(libraries), any_strides_(any_strides) {}

    // False, perhaps with Python's error set, unless each is dense, aligned, on the host, and writable if an output.
    bool add(PyObject* tuple, bool are_outputs) {
        const ssize_t size = PyTuple_Size(tuple);
        if (size < 0 || count_ + size > kMost) return false;
        for (ssize_t n = 0; n < size; ++n) {
            PyObject* operand = PyTuple_GetItem(tuple, n);
            const Owned type(PyObject_Type(operand));
            // A subclass may mean something else by its memory, as a masked array and a fake tensor do.
            const bool is_torch = type == with_.tensor || type == with_.parameter;
            if (!(is_torch ? add_tensor(operand, are_outputs)
                           : type == with_.ndarray && add_array(operand, are_outputs)))
                return false;
        }
        if (!are_outputs) inputs_ = count_;
        return true;
    }

    // All that a plan depends on. numpy's dtypes go in as objects: only they tell bf16 from any other two bytes.
    // So do torch's of one byte, since DLPack shows uint1 to uint7 as uint8, and int1 to int7 as int8. And so do
    // the types of the options, the request's first item, since False equals 0.0 but is refused.
    PyObject* key(PyObject* request) const {
        PyObject* options = PyTuple_GetItem(request, 0);
        const ssize_t option_count = PyTuple_Size(options);
        const Owned facts(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(facts_), used_ * sizeof *facts_));
        const Owned key(facts ? PyTuple_New(2 + option_count + typed_count_) : nullptr);
        if (!key) return nullptr;
        ssize_t at = 0;
        const auto append = [&](PyObject* item) { PyTuple_SetItem(key, at++, item); };
        append(new_reference(request));
        append(new_reference(facts));
        for (ssize_t n = 0; n < option_count; ++n) append(PyObject_Type(PyTuple_GetItem(options, n)));
        for (int n = 0; n < typed_count_; ++n) append(PyObject_GetAttr(typed_[n], with_.dtype_name));
        return new_reference(key);
    }

    // An output may be exactly an input, and must be clear of all else.
    bool are_apart() const {
        for (int out = inputs_; out < count_; ++out) {
            for (int other = 0; other < out; ++other) {
                const bool in_place = other < inputs_ && begins_[other] == begins_[out] && ends_[other] == ends_[out];
                if (!in_place && begins_[other] < ends_[out] && begins_[out] < ends_[other]) return false;
            }
        }
        return true;
    }

    // As torch's own in-place operators do, so that autograd notices a saved tensor being overwritten.
    bool mark_written() const {
        if (!written_count_) return true;
        const Owned written(PyTuple_New(written_count_));
        if (!written) return false;
        for (int n = 0; n < written_count_; ++n) PyTuple_SetItem(written, n, new_reference(written_[n]));
        return Owned(call_with(with_.increment_version, written)) != nullptr;
    }

    // For outputs that were just allocated. Faulting them in by 4 KiB takes twice as long as a kernel's work on
    // them. numpy asks for huge pages from the same size on, but torch only if an environment variable says so.
    void ask_for_huge_pages() const {
#ifdef MADV_HUGEPAGE
        constexpr uintptr_t kHuge = 2 << 20;
        for (int out = inputs_; out < count_; ++out) {
            if (ends_[out] - begins_[out] < 2 * kHuge) continue;
            const uintptr_t begin = (begins_[out] + kHuge - 1) / kHuge * kHuge, end = ends_[out] / kHuge * kHuge;
            madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // a refusal only costs speed
        }
#endif
    }

    void* address(int place) const { return reinterpret_cast<void*>(begins_[place]); }

private:
    static bool is_false(const Owned& value) { return value && PyObject_IsTrue(value) == 0; }

    bool add_array(PyObject* array, bool is_output) {
        Py_buffer view;
        if (PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS | (is_output ? PyBUF_WRITABLE : 0))) return false;
        typed_[typed_count_++] = array;
        const bool usable = record(-1, view.data, view.item_bytes, view.rank, view.shape);
        PyBuffer_Release(&view);
        return usable;
    }

    bool add_tensor(PyObject* tensor, bool is_output) {
        // DLPack would show a negated view's memory without its sign.
        if (!is_false(Owned(with_.is_neg(tensor, nullptr)))) return false;
        if (is_output) {
            if (!is_false(Owned(PyObject_GetAttr(tensor, with_.requires_grad_name)))) return false;
            written_[written_count_++] = tensor;
        }
        if (with_.exchange) {
            DLTensor view;
            return with_.exchange->view(tensor, &view) == 0 && add_view(tensor, view);
        }
        const Owned capsule(call_with(with_.to_dlpack, tensor));
        const void* view = capsule ? PyCapsule_GetPointer(capsule, "dltensor") : nullptr;
        return view && add_view(tensor, *static_cast<const DLTensor*>(view));
    }

    // A view of a storage that was freed has its offset as its address. No offset reaches where mmap puts memory.
    bool is_freed(PyObject* tensor, const char* data, int64_t item_bytes) const {
        const auto address = reinterpret_cast<intptr_t>(data);
        if (!address || address >> 44) return false;
        const Owned offset(with_.storage_offset(tensor, nullptr));
        return !offset || PyLong_AsLongLong(offset) * item_bytes == address;
    }

    bool add_view(PyObject* tensor, const DLTensor& view) {
        if (view.device_type != kDLCPU || view.lanes != 1) return false;
        if (view.bits == 8) typed_[typed_count_++] = tensor;
        char* data = view.data ? view.data + view.byte_offset : nullptr;
        if (is_freed(tensor, data, view.bits / 8)) return false;
        if (!record(view.code << 8 | view.bits, data, view.bits / 8, view.rank, view.shape)) return false;
        int64_t elements = 1;
        for (int axis = view.rank - 1; axis >= 0; elements *= view.shape[axis--]) {
            const int64_t stride = view.strides && view.shape[axis] > 1 ? view.strides[axis] : elements;
            if (any_strides_)
                facts_[used_++] = stride;
            else if (stride != elements)
                return false;
        }
        return true;
    }

    template <class Length>
    bool record(int64_t kind, void* data, int64_t item_bytes, int rank, const Length* shape) {
        const auto address = reinterpret_cast<uintptr_t>(data);
        if (rank > kMostAxes || !item_bytes || address % item_bytes) return false;
        facts_[used_++] = kind * 256 + rank;
        int64_t bytes = item_bytes;
        for (int axis = 0; axis < rank; ++axis) bytes *= facts_[used_++] = shape[axis];
        begins_[count_] = address;
        ends_[count_++] = address + bytes;
        return data || !bytes;  // a tensor of zeros may have no memory
    }

    const Libraries& with_;
    const bool any_strides_;
    int count_ = 0, inputs_ = 0, used_ = 0, typed_count_ = 0, written_count_ = 0;
    uintptr_t begins_[kMost], ends_[kMost];
    int64_t facts_[kMost * (1 + 2 * kMostAxes)];
    PyObject *typed_[kMost], *written_[kMost];
};

}  // namespace bn3dlab
