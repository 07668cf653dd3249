// The macros that the vendor's build generates for an operator project. The emulator's headers have their own.
#pragma once
#include "kernel_operator.h"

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
