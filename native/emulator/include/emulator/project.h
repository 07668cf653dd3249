// What the vendor's build gives the kernel of an operator project: tiling keys, tiling data and the workspace.
// As the vendor's macros do, these need no semicolon. A project's own test headers may have defined some of these
// already.
#pragma once
#include "language.h"

namespace bn3dlab::emu {
// With no pointer in their own text, the macros below do not make a kernel need the checks of pointers.
template <class Struct>
const Struct& tiling_at(const void* address, int64_t bytes = sizeof(Struct)) {
    copy_tiling(bytes);
    return *static_cast<const Struct*>(address);
}
}  // namespace bn3dlab::emu

// A build has one tiling key, which it gets as TILING_KEY_VAR. The CPU test harness sets it at run time instead.
#ifndef TILING_KEY_VAR
inline constexpr struct {
    operator uint64_t() const { return bn3dlab::emu::tiling_key({"TILING_KEY_VAR", bn3dlab::emu::here()}); }
} TILING_KEY_VAR{};
#endif
#ifndef TILING_KEY_IS
#define TILING_KEY_IS(key) (TILING_KEY_VAR == (key))
#endif

#ifndef REGISTER_TILING_DEFAULT
#define REGISTER_TILING_DEFAULT(Struct) using bn3dlab_default_tiling [[maybe_unused]] = Struct;
#endif
#define REGISTER_TILING_FOR_TILINGKEY(condition, Struct)
#define REGISTER_NONE_TILING
#ifndef GET_TILING_DATA_WITH_STRUCT
#define GET_TILING_DATA_WITH_STRUCT(Struct, name, address) \
    Struct name = ::bn3dlab::emu::tiling_at<Struct>((const void*)(address));
#endif
#ifndef GET_TILING_DATA
#define GET_TILING_DATA(name, address) \
    bn3dlab_default_tiling name = ::bn3dlab::emu::tiling_at<bn3dlab_default_tiling>((const void*)(address));
#endif
#ifndef GET_TILING_DATA_MEMBER
#define GET_TILING_DATA_MEMBER(Struct, member, name, address) \
    auto name = ::bn3dlab::emu::tiling_at<Struct>((const void*)(address), sizeof(Struct::member)).member;
#endif
#ifndef GET_TILING_DATA_PTR_WITH_STRUCT
#define GET_TILING_DATA_PTR_WITH_STRUCT(Struct, name, address) Struct* name = (Struct*)(address)
#endif
#define __tiling_data_ptr__
#define ENABLE_DETERMINISTIC()

// The values of ORIG_DTYPE_<INPUT> and FORMAT_<INPUT>.
#ifndef DT_FLOAT
#define DT_FLOAT 0
#endif
#ifndef DT_FLOAT16
#define DT_FLOAT16 1
#endif
#ifndef DT_INT8
#define DT_INT8 2
#endif
#ifndef DT_INT32
#define DT_INT32 3
#endif
#ifndef DT_UINT8
#define DT_UINT8 4
#endif
#ifndef DT_INT16
#define DT_INT16 6
#endif
#ifndef DT_UINT16
#define DT_UINT16 7
#endif
#ifndef DT_UINT32
#define DT_UINT32 8
#endif
#ifndef DT_INT64
#define DT_INT64 9
#endif
#ifndef DT_UINT64
#define DT_UINT64 10
#endif
#ifndef DT_DOUBLE
#define DT_DOUBLE 11
#endif
#ifndef DT_BOOL
#define DT_BOOL 12
#endif
#ifndef DT_COMPLEX64
#define DT_COMPLEX64 16
#endif
#ifndef DT_BF16
#define DT_BF16 27
#endif
#ifndef DT_INT4
#define DT_INT4 29
#endif
#ifndef DT_HIFLOAT8
#define DT_HIFLOAT8 34
#endif
#ifndef DT_FLOAT8_E5M2
#define DT_FLOAT8_E5M2 35
#endif
#ifndef DT_FLOAT8_E4M3FN
#define DT_FLOAT8_E4M3FN 36
#endif
#ifndef DT_COMPLEX128
#define DT_COMPLEX128 17
#endif
#ifndef DT_UINT1
#define DT_UINT1 30
#endif
#ifndef DT_COMPLEX32
#define DT_COMPLEX32 33
#endif
#ifndef DT_FLOAT8_E8M0
#define DT_FLOAT8_E8M0 37
#endif
#ifndef DT_FLOAT4_E2M1
#define DT_FLOAT4_E2M1 40
#endif
#ifndef DT_FLOAT4_E1M2
#define DT_FLOAT4_E1M2 41
#endif
#ifndef FORMAT_NCHW
#define FORMAT_NCHW 0
#endif
#ifndef FORMAT_NHWC
#define FORMAT_NHWC 1
#endif
#ifndef FORMAT_ND
#define FORMAT_ND 2
#endif
#ifndef FORMAT_NC1HWC0
#define FORMAT_NC1HWC0 3
#endif
#ifndef FORMAT_NDHWC
#define FORMAT_NDHWC 27
#endif
#ifndef FORMAT_FRACTAL_NZ
#define FORMAT_FRACTAL_NZ 29
#endif
#ifndef FORMAT_NCDHW
#define FORMAT_NCDHW 30
#endif
#ifndef FORMAT_NDC1HWC0
#define FORMAT_NDC1HWC0 32
#endif

// The vendor's CPU build checks these, and its build for a card drops them.
#ifndef ASSERT
#if defined(ASCENDC_CPU_DEBUG) && ASCENDC_CPU_DEBUG
#define ASSERT(...) ascendc_assert(__VA_ARGS__)
#else
#define ASSERT(...)
#endif
#endif
#define ASSERT_MSG(condition, ...) ASSERT(condition)
#define ASCENDC_ASSERT(condition, ...) ASSERT(condition)
#define ascendc_assert(...) ::AscendC::detail::check(::bn3dlab::emu::here(), __VA_ARGS__)
#undef assert
#define assert(...) ascendc_assert(__VA_ARGS__)

namespace AscendC {

constexpr uint64_t RESERVED_WORKSPACE = 16 << 20;  // the system's part, which comes first, except in the test harness

inline GM_ADDR GetUserWorkspace(GM_ADDR workspace) {
    if (emu::locals().harness) return workspace;
    // A card ignores the argument. In an operator project, that is the user's part already.
    return (emu::locals().workspace ? emu::locals().workspace : workspace) + RESERVED_WORKSPACE;
}
inline void SetSysWorkspaceForce(GM_ADDR workspace) { emu::locals().workspace = workspace; }
inline void SetSysWorkspace(GM_ADDR workspace) {
    if (!emu::locals().workspace) SetSysWorkspaceForce(workspace);
}

// They only warm the instruction cache, which is not modelled.
inline void ICachePreLoad(int64_t) {}
inline void PRELOAD(int64_t) {}

// It holds back only the compiler.
inline void Barrier() {}

// The scalar unit idles for a few cycles, which are not modelled.
template <int count = 1>
inline void Nop() {}

inline void Trap(BN3DLAB_SITE) { emu::trap("stops the kernel", {"Trap", site}); }

namespace detail {
template <class Condition, class... Message>
void check(emu::Site site, const Condition& holds, const Message&...) {
    if (!holds) emu::trap("fails", {"An assertion", site});
}
}  // namespace detail

}  // namespace AscendC

inline GM_ADDR GetSysWorkSpacePtr() { return bn3dlab::emu::locals().workspace; }

namespace AscendC {
using ::GetSysWorkSpacePtr;
}
