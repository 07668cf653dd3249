// The runtime calls that a stand-alone program needs. Every call finishes before it returns.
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
    static char object;
    if (handle) *handle = &object;
    return status(handle);
}
}  // namespace bn3dlab::emu

inline aclError aclInit(const char*) { return ACL_SUCCESS; }
inline aclError aclFinalize() { return ACL_SUCCESS; }
inline aclError aclrtSetDevice(int32_t device) { return bn3dlab::emu::status(device == 0); }
inline aclError aclrtResetDevice(int32_t device) { return bn3dlab::emu::status(device == 0); }
inline aclError aclrtCreateContext(aclrtContext* context, int32_t) { return bn3dlab::emu::make_handle(context); }
inline aclError aclrtDestroyContext(aclrtContext) { return ACL_SUCCESS; }
inline aclError aclrtCreateStream(aclrtStream* stream) { return bn3dlab::emu::make_handle(stream); }
inline aclError aclrtDestroyStream(aclrtStream) { return ACL_SUCCESS; }
inline aclError aclrtSynchronizeStream(aclrtStream) { return ACL_SUCCESS; }
inline aclError aclrtSynchronizeDevice() { return ACL_SUCCESS; }
inline float aclFloat16ToFloat(aclFloat16 value) { return bn3dlab::emu::Half::widen(value); }
inline aclFloat16 aclFloatToFloat16(float value) { return bn3dlab::emu::Half::narrow(value); }

inline aclError aclrtMalloc(void** address, size_t bytes, aclrtMemMallocPolicy, BN3DLAB_SITE) {
    if (!address || !bytes) return ACL_ERROR_INVALID_PARAM;
    *address = bn3dlab::emu::allocate_global(bytes, site);
    return *address ? ACL_SUCCESS : ACL_ERROR_BAD_ALLOC;
}

inline aclError aclrtFree(void* address) { return bn3dlab::emu::status(bn3dlab::emu::free_global(address)); }

inline aclError aclrtMallocHost(void** address, size_t bytes) {
    if (!address || !bytes) return ACL_ERROR_INVALID_PARAM;
    *address = malloc(bytes);
    return *address ? ACL_SUCCESS : ACL_ERROR_BAD_ALLOC;
}

inline aclError aclrtFreeHost(void* address) {
    free(address);
    return ACL_SUCCESS;
}

inline aclError aclrtMemcpy(void* dst, size_t room, const void* src, size_t bytes, aclrtMemcpyKind kind, BN3DLAB_SITE) {
    using bn3dlab::emu::host_access;
    const bool from_device = kind == ACL_MEMCPY_DEVICE_TO_HOST || kind == ACL_MEMCPY_DEVICE_TO_DEVICE;
    const bool to_device = kind == ACL_MEMCPY_HOST_TO_DEVICE || kind == ACL_MEMCPY_DEVICE_TO_DEVICE;
    if (!dst || !src || bytes > room || (from_device && !host_access(src, bytes, false, {"aclrtMemcpy", site})) ||
        (to_device && !host_access(dst, bytes, true, {"aclrtMemcpy", site}))) {
        return ACL_ERROR_INVALID_PARAM;
    }
    memmove(dst, src, bytes);
    return ACL_SUCCESS;
}

inline aclError aclrtMemset(void* dst, size_t room, int32_t value, size_t bytes, BN3DLAB_SITE) {
    if (!dst || bytes > room || !bn3dlab::emu::host_access(dst, bytes, true, {"aclrtMemset", site})) {
        return ACL_ERROR_INVALID_PARAM;
    }
    memset(dst, value, bytes);
    return ACL_SUCCESS;
}

inline aclError aclrtMemcpyAsync(void* dst, size_t room, const void* src, size_t bytes, aclrtMemcpyKind kind,
                                 aclrtStream, BN3DLAB_SITE) {
    return aclrtMemcpy(dst, room, src, bytes, kind, site);
}

inline aclError aclrtMemsetAsync(void* dst, size_t room, int32_t value, size_t bytes, aclrtStream, BN3DLAB_SITE) {
    return aclrtMemset(dst, room, value, bytes, site);
}
