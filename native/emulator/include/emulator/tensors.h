// LocalTensor and GlobalTensor: typed views of UB and GM.
#pragma once
#include "language.h"

namespace AscendC {

enum class TPosition { GM, VECIN, VECOUT, VECCALC, LCM = VECCALC, MAX };
using QuePosition = TPosition;
enum class CacheMode { CACHE_MODE_DISABLE, CACHE_MODE_NORMAL };
enum class CacheRwMode { READ = 1, WRITE = 2, RW = 3 };
enum class Hardware { UB };

namespace detail {

#define BN3DLAB_INLINE __attribute__((always_inline)) inline

// Inlined up to the kernel's own code, which alone shows whether the value is used.
template <class T>
BN3DLAB_INLINE T watched(T value, emu::Doubt doubt, emu::Call call) {
    if (doubt == emu::Doubt::None) return value;
    if constexpr (sizeof(T) <= sizeof(uint64_t)) {
        const uint64_t bits = emu::use_scalar(emu::bits_of(value), doubt, call);
        __builtin_memcpy(static_cast<void*>(&value), &bits, sizeof value);
    }
    return value;
}

// What tensor(index) gives: an element that is read or written when it is used.
template <class Tensor>
struct Reference {
    using T = typename Tensor::PrimType;
    BN3DLAB_INLINE operator T() const { return tensor.GetValue(0, site); }
    template <class U, std::enable_if_t<std::is_class_v<T> && std::is_arithmetic_v<U>, int> = 0>
    BN3DLAB_INLINE explicit operator U() const {
        return static_cast<U>(tensor.GetValue(0, site));
    }
    const Reference& operator=(T value) const {
        tensor.SetValue(0, value, site);
        return *this;
    }
    const Reference& operator=(const Reference& other) const { return *this = T(other); }
#define BN3DLAB_COMPOUND(sign)                                                                    \
    const Reference& operator sign## = (T value) const { return *this = T(T(*this) sign value); } \
    static_assert(true)
    BN3DLAB_COMPOUND(+);
    BN3DLAB_COMPOUND(-);
    BN3DLAB_COMPOUND(*);
    BN3DLAB_COMPOUND(/);
    BN3DLAB_COMPOUND(%);
    BN3DLAB_COMPOUND(&);
    BN3DLAB_COMPOUND(|);
    BN3DLAB_COMPOUND(^);
    BN3DLAB_COMPOUND(<<);
    BN3DLAB_COMPOUND(>>);
#undef BN3DLAB_COMPOUND
    Reference(const Tensor& at, emu::Site where) : tensor(at), site(where) {}
    Reference(const Reference&) = default;

    Tensor tensor;
    emu::Site site;
};

// An operator takes no default argument, so its right operand notes the caller's place as it is converted.
template <class Tensor>
struct Located {
    Located(const Tensor& given, BN3DLAB_SITE) : tensor(given), where(site) {}
    Tensor tensor;
    emu::Site where;
};

// What `a + b` gives. It is computed when a tensor is assigned it, over all of that tensor.
template <emu::Op op, class Tensor>
struct Expression {
    void into(const Tensor&) const;
    Tensor a;
    Located<Tensor> b;
    const char* name;
};

// What `a < b` gives. It is computed when a tensor of bits is assigned it, over all of `a`.
template <class Tensor>
struct Comparison {
    void into(const emu::Local& bits) const;
    Tensor a;
    Located<Tensor> b;
    CMPMODE mode;
};

}  // namespace detail

template <class T>
class LocalTensor {
public:
    using PrimType = T;

    LocalTensor() = default;
    explicit LocalTensor(const emu::Local& local) : view(local), size_(local.end - local.at) {}
    LocalTensor(TPosition, uint32_t address, uint32_t count, BN3DLAB_SITE)
        : LocalTensor(emu::place_buffer(address, emu::bytes_of<T>(count), false, {"LocalTensor", site})) {
        SetSize(count);
    }

    LocalTensor operator[](uint32_t offset) const {
        LocalTensor result = *this;
        result.view.at += emu::bytes_of<T>(offset);
        result.size_ -= emu::bytes_of<T>(offset);
        return result;
    }

#define BN3DLAB_OPERATOR(sign, op)                                                                            \
    detail::Expression<emu::Op::op, LocalTensor> operator sign(const detail::Located<LocalTensor>& b) const { \
        return {*this, b, #op};                                                                               \
    }                                                                                                         \
    static_assert(true)
    BN3DLAB_OPERATOR(+, Add);
    BN3DLAB_OPERATOR(-, Sub);
    BN3DLAB_OPERATOR(*, Mul);
    BN3DLAB_OPERATOR(/, Div);
    BN3DLAB_OPERATOR(&, And);
    BN3DLAB_OPERATOR(|, Or);
#undef BN3DLAB_OPERATOR
    template <emu::Op op>
    void operator=(const detail::Expression<op, LocalTensor>& expression) {
        expression.into(*this);
    }

#define BN3DLAB_RELATION(sign, mode)                                                             \
    detail::Comparison<LocalTensor> operator sign(const detail::Located<LocalTensor>& b) const { \
        return {*this, b, CMPMODE::mode};                                                        \
    }                                                                                            \
    static_assert(true)
    BN3DLAB_RELATION(<, LT);
    BN3DLAB_RELATION(>, GT);
    BN3DLAB_RELATION(==, EQ);
    BN3DLAB_RELATION(<=, LE);
    BN3DLAB_RELATION(>=, GE);
    BN3DLAB_RELATION(!=, NE);
#undef BN3DLAB_RELATION
    template <class Tensor>
    void operator=(const detail::Comparison<Tensor>& comparison) {
        comparison.into(view);
    }

    template <class U>
    LocalTensor<U> ReinterpretCast() const {
        LocalTensor<U> result(view);
        result.SetSize(static_cast<uint32_t>(emu::count_of<U>(size_)));
        return result;
    }

    uint64_t GetPhyAddr(uint32_t offset = 0) const {
        return reinterpret_cast<uintptr_t>(emu::expose(view)) + emu::bytes_of<T>(offset);
    }
    uint32_t GetSize() const { return static_cast<uint32_t>(emu::count_of<T>(size_)); }
    void SetSize(uint32_t count) { size_ = emu::bytes_of<T>(count); }
    uint32_t GetLength() const { return static_cast<uint32_t>(size_); }
    void SetBufferLen(uint32_t bytes) { size_ = bytes; }
    detail::Reference<LocalTensor> operator()(uint32_t index, BN3DLAB_SITE) const { return {(*this)[index], site}; }

    BN3DLAB_INLINE T GetValue(uint32_t index, BN3DLAB_SITE) const {
        static_assert(!emu::kIsPacked<T>, "GetValue of a 4-bit type is not emulated");
        T value{};
        const emu::Call call{"GetValue", site};
        const emu::Doubt doubt =
            emu::scalar_access((*this)[index].view, &value, kSize, std::is_integral_v<T>, false, call);
        return detail::watched(value, doubt, call);
    }

    template <class U>
    void SetValue(uint32_t index, U given, BN3DLAB_SITE) const {
        static_assert(!emu::kIsPacked<T>, "SetValue of a 4-bit type is not emulated");
        T value = static_cast<T>(given);
        emu::scalar_access((*this)[index].view, &value, kSize, std::is_integral_v<T>, true, {"SetValue", site});
    }

    emu::Local view;

private:
    static constexpr int64_t kSize = sizeof(T);
    int64_t size_ = 0;
};

template <class T>
class GlobalTensor {
public:
    using PrimType = T;

    // The hardware does not enforce `count`, so bounds are those of the allocation.
    void SetGlobalBuffer(T* address, uint64_t count = 0) {
        view = {const_cast<char*>(reinterpret_cast<const char*>(address))};
        size_ = count;
    }

    GlobalTensor operator[](uint64_t offset) const {
        GlobalTensor result = *this;
        result.view.offset += emu::bytes_of<T>(static_cast<int64_t>(offset));
        result.size_ -= size_ ? offset : 0;
        return result;
    }

    template <CacheRwMode access = CacheRwMode::RW>
    void SetL2CacheHint(CacheMode mode) {
        if (access != CacheRwMode::WRITE) view.bypass_reads = mode == CacheMode::CACHE_MODE_DISABLE;
        if (access != CacheRwMode::READ) view.bypass_writes = mode == CacheMode::CACHE_MODE_DISABLE;
    }

    T* GetPhyAddr(uint64_t offset = 0) const { return reinterpret_cast<T*>(view.base + view.offset) + offset; }
    uint64_t GetSize() const { return size_; }
    detail::Reference<GlobalTensor> operator()(uint64_t index, BN3DLAB_SITE) const { return {(*this)[index], site}; }

    template <class U>
    GlobalTensor<U> ReinterpretCast() const {
        GlobalTensor<U> result;
        result.SetGlobalBuffer(nullptr, size_ * sizeof(T) / sizeof(U));
        result.view = view;
        return result;
    }

    BN3DLAB_INLINE T GetValue(uint64_t index, BN3DLAB_SITE) const {
        std::remove_const_t<T> value{};
        const emu::Call call{"GetValue", site};
        const emu::Doubt doubt =
            emu::scalar_access((*this)[index].view, &value, sizeof(T), std::is_integral_v<T>, false, call);
        return detail::watched(value, doubt, call);
    }

    void SetValue(uint64_t index, T value, BN3DLAB_SITE) const {
        emu::scalar_access((*this)[index].view, &value, sizeof(T), std::is_integral_v<T>, true, {"SetValue", site});
    }

    emu::Global view;

private:
    uint64_t size_ = 0;
};

template <class T, TPosition>
inline bool PopStackBuffer(LocalTensor<T>& tensor, BN3DLAB_SITE) {
    tensor = LocalTensor<T>(emu::stack_buffer({"PopStackBuffer", site}));
    return tensor.GetSize() > 0;
}

template <Hardware = Hardware::UB>
class LocalMemAllocator {
public:
    template <class T>
    LocalTensor<T> Alloc(uint32_t count, BN3DLAB_SITE) {
        LocalTensor<T> tensor(emu::place_buffer(next_, emu::bytes_of<T>(count), true, {"Alloc", site}));
        tensor.SetSize(count);
        next_ = static_cast<uint32_t>(tensor.view.end);
        return tensor;
    }
    template <TPosition, class T>
    LocalTensor<T> Alloc(uint32_t count, BN3DLAB_SITE) {
        return Alloc<T>(count, site);
    }
    template <class T, uint32_t count>
    LocalTensor<T> Alloc(BN3DLAB_SITE) {
        return Alloc<T>(count, site);
    }
    template <TPosition, class T, uint32_t count>
    LocalTensor<T> Alloc(BN3DLAB_SITE) {
        return Alloc<T>(count, site);
    }
    uint32_t GetCurAddr() const { return next_; }

private:
    uint32_t next_ = 0;
};

}  // namespace AscendC
