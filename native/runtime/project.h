// The macros that the vendor's build generates for an operator project. The emulator's headers have their own.
#pragma once
#include "kernel_operator.h"

// The values of ORIG_DTYPE_<INPUT> and FORMAT_<INPUT>. In a direct launch CANN has them as enumerators, with other
// numbers, and #if takes every enumerator for 0.
#define DT_FLOAT 0
#define DT_FLOAT16 1
#define DT_INT8 2
#define DT_INT32 3
#define DT_UINT8 4
#define DT_INT16 6
#define DT_UINT16 7
#define DT_UINT32 8
#define DT_INT64 9
#define DT_UINT64 10
#define DT_DOUBLE 11
#define DT_BOOL 12
#define DT_COMPLEX64 16
#define DT_COMPLEX128 17
#define DT_BF16 27
#define DT_UNDEFINED 28
#define DT_INT4 29
#define DT_UINT1 30
#define DT_INT2 31
#define DT_UINT2 32
#define DT_COMPLEX32 33
#define DT_HIFLOAT8 34
#define DT_FLOAT8_E5M2 35
#define DT_FLOAT8_E4M3FN 36
#define DT_FLOAT8_E8M0 37
#define DT_FLOAT6_E3M2 38
#define DT_FLOAT6_E2M3 39
#define DT_FLOAT4_E2M1 40
#define DT_FLOAT4_E1M2 41
#define FORMAT_NCHW 0
#define FORMAT_NHWC 1
#define FORMAT_ND 2
#define FORMAT_NC1HWC0 3
#define FORMAT_FRACTAL_Z 4
#define FORMAT_NC1HWC0_C04 12
#define FORMAT_FRACTAL_Z_C04 13
#define FORMAT_CHWN 14
#define FORMAT_HWCN 16
#define FORMAT_NDHWC 27
#define FORMAT_FRACTAL_NZ 29
#define FORMAT_NCDHW 30
#define FORMAT_DHWCN 31
#define FORMAT_NDC1HWC0 32
#define FORMAT_FRACTAL_Z_3D 33
#define FORMAT_CN 34
#define FORMAT_NC 35
#define FORMAT_DHWNC 36
#define FORMAT_NCL 47

#ifndef BN3DLAB_CHIP

namespace bn3dlab {

// A struct in GM cannot be assigned to one in a core's own memory.
template <class Struct>
__aicore__ inline void read_tiling(Struct& tiling, GM_ADDR address) {
    uint8_t* bytes = reinterpret_cast<uint8_t*>(&tiling);
    if constexpr (sizeof(Struct) % 8 == 0 && alignof(Struct) >= 8) {
        for (uint32_t n = 0; n < sizeof(Struct) / 8; ++n)
            reinterpret_cast<uint64_t*>(bytes)[n] = reinterpret_cast<__gm__ uint64_t*>(address)[n];
    } else {
        for (uint32_t n = 0; n < sizeof(Struct); ++n) bytes[n] = address[n];
    }
}

}  // namespace bn3dlab

#undef REGISTER_TILING_DEFAULT
#define REGISTER_TILING_DEFAULT(Struct) using bn3dlab_default_tiling [[maybe_unused]] = Struct
#undef REGISTER_TILING_FOR_TILINGKEY
#define REGISTER_TILING_FOR_TILINGKEY(condition, Struct)
#undef TILING_KEY_IS
#define TILING_KEY_IS(key) (TILING_KEY_VAR == (key))
#undef GET_TILING_DATA_WITH_STRUCT
#define GET_TILING_DATA_WITH_STRUCT(Struct, name, address) \
    Struct name;                                           \
    ::bn3dlab::read_tiling(name, address)
#undef GET_TILING_DATA
#define GET_TILING_DATA(name, address) GET_TILING_DATA_WITH_STRUCT(bn3dlab_default_tiling, name, address)
#undef GET_TILING_DATA_MEMBER
#define GET_TILING_DATA_MEMBER(Struct, member, name, address) \
    decltype(Struct::member) name;                            \
    ::bn3dlab::read_tiling(name, (address) + __builtin_offsetof(Struct, member))
#undef GET_TILING_DATA_PTR_WITH_STRUCT
#define GET_TILING_DATA_PTR_WITH_STRUCT(Struct, name, address) \
    __gm__ Struct* name = reinterpret_cast<__gm__ Struct*>(address)
#undef __tiling_data_ptr__
#define __tiling_data_ptr__ __gm__

#endif
