// The runtime calls that a stand-alone program needs. Work on a stream is done at once, and
// counts as pending until the host waits for it.
#pragma once
#include <stdlib.h>
#include <string.h>

#include "../emulator/language.h"

using aclError = int;
using aclrtStream = void*;
using aclrtContext = void*;
using aclFloat16 = uint16_t;

constexpr aclError ACL_SUCCESS = 0, ACL_ERROR_NONE = 0;
constexpr aclError ACL_ERROR_INVALID_PARAM = 100000, ACL_ERROR_BAD_ALLOC = 200000;

enum aclrtMemMallocPolicy { ACL_MEM_MALLOC_HUGE_FIRST, ACL_MEM_MALLOC_HUGE_ONLY, ACL_MEM_MALLOC_NORMAL_ONLY };
enum aclrtMemcpyKind {
    ACL_MEMCPY_HOST_TO_HOST,
    ACL_MEMCPY_HOST_TO_DEVICE,
    ACL_MEMCPY_DEVICE_TO_HOST,
    ACL_MEMCPY_DEVICE_TO_DEVICE,
};
enum aclDataType { ACL_FLOAT = 0, ACL_FLOAT16 = 1, ACL_INT32 = 3, ACL_BF16 = 27 };
enum aclFormat { ACL_FORMAT_ND = 2 };

namespace bn3dlab::emu {
inline aclError status(bool fine) { return fine ? ACL_SUCCESS : ACL_ERROR_INVALID_PARAM; }
inline aclError make_handle(void** handle) {
    static uintptr_t made = 0;
    if (handle) *handle = reinterpret_cast<void*>(__atomic_add_fetch(&made, 8, __ATOMIC_RELAXED));
    return status(handle);
}
inline aclError wait_for(aclrtStream handle) {
    const Stream stream = reinterpret_cast<Stream>(handle);
    synchronise(&stream);
    return ACL_SUCCESS;
}
inline aclError copy(void* dst, size_t room, const void* src, size_t bytes, aclrtMemcpyKind kind, const Stream* stream,
                     Call call) {
    const bool from_device = kind == ACL_MEMCPY_DEVICE_TO_HOST || kind == ACL_MEMCPY_DEVICE_TO_DEVICE;
    const bool to_device = kind == ACL_MEMCPY_HOST_TO_DEVICE || kind == ACL_MEMCPY_DEVICE_TO_DEVICE;
    return status(dst && src && bytes <= room && host_copy(dst, to_device, src, from_device, bytes, stream, call));
}
}  // namespace bn3dlab::emu

inline aclError aclInit(const char*) { return ACL_SUCCESS; }
inline aclError aclFinalize() { return ACL_SUCCESS; }
inline aclError aclrtSetDevice(int32_t device) { return bn3dlab::emu::status(device >= 0); }
inline aclError aclrtResetDevice(int32_t device) { return bn3dlab::emu::status(device >= 0); }
inline aclError aclrtCreateContext(aclrtContext* context, int32_t) { return bn3dlab::emu::make_handle(context); }
inline aclError aclrtDestroyContext(aclrtContext) { return ACL_SUCCESS; }
inline aclError aclrtCreateStream(aclrtStream* stream) { return bn3dlab::emu::make_handle(stream); }
inline aclError aclrtDestroyStream(aclrtStream stream) { return bn3dlab::emu::wait_for(stream); }
inline aclError aclrtSynchronizeStream(aclrtStream stream) { return bn3dlab::emu::wait_for(stream); }
inline aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t) {
    return bn3dlab::emu::wait_for(stream);
}
inline aclError aclrtSynchronizeDevice() {
    bn3dlab::emu::synchronise(nullptr);
    return ACL_SUCCESS;
}
inline float aclFloat16ToFloat(aclFloat16 value) { return bn3dlab::emu::Fp16Format::widen(value); }
inline aclFloat16 aclFloatToFloat16(float value) { return bn3dlab::emu::Fp16Format::narrow(value); }

inline aclError aclrtMalloc(void** address, size_t bytes, aclrtMemMallocPolicy, BN3DLAB_SITE) {
    if (!address || !bytes) return ACL_ERROR_INVALID_PARAM;
    *address = bn3dlab::emu::allocate_global(bytes, false, {"aclrtMalloc", site});
    return *address ? ACL_SUCCESS : ACL_ERROR_BAD_ALLOC;
}

inline aclError aclrtFree(void* address) { return bn3dlab::emu::status(bn3dlab::emu::free_global(address)); }

inline aclError aclrtMallocHost(void** address, size_t bytes) {
    if (!address || !bytes) return ACL_ERROR_INVALID_PARAM;
    *address = bn3dlab::emu::allocate_pinned(bytes);
    return *address ? ACL_SUCCESS : ACL_ERROR_BAD_ALLOC;
}

inline aclError aclrtFreeHost(void* address) {
    bn3dlab::emu::free_pinned(address);
    return ACL_SUCCESS;
}

inline aclError aclrtMemcpy(void* dst, size_t room, const void* src, size_t bytes, aclrtMemcpyKind kind, BN3DLAB_SITE) {
    return bn3dlab::emu::copy(dst, room, src, bytes, kind, nullptr, {"aclrtMemcpy", site});
}

inline aclError aclrtMemcpyAsync(void* dst, size_t room, const void* src, size_t bytes, aclrtMemcpyKind kind,
                                 aclrtStream handle, BN3DLAB_SITE) {
    const auto stream = reinterpret_cast<bn3dlab::emu::Stream>(handle);
    return bn3dlab::emu::copy(dst, room, src, bytes, kind, &stream, {"aclrtMemcpyAsync", site});
}

inline aclError aclrtMemset(void* dst, size_t room, int32_t value, size_t bytes, BN3DLAB_SITE) {
    return bn3dlab::emu::status(dst && bytes <= room &&
                                bn3dlab::emu::host_fill(dst, value, bytes, nullptr, {"aclrtMemset", site}));
}

inline aclError aclrtMemsetAsync(void* dst, size_t room, int32_t value, size_t bytes, aclrtStream handle,
                                 BN3DLAB_SITE) {
    const auto stream = reinterpret_cast<bn3dlab::emu::Stream>(handle);
    return bn3dlab::emu::status(dst && bytes <= room &&
                                bn3dlab::emu::host_fill(dst, value, bytes, &stream, {"aclrtMemsetAsync", site}));
}
