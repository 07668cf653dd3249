// What the vendor's build gives the kernel of an operator project: tiling keys, tiling data and the workspace.
#pragma once
#include "language.h"

// A build has one tiling key, which it gets as TILING_KEY_VAR.
#define TILING_KEY_IS(key) (TILING_KEY_VAR == (key))

#define REGISTER_TILING_DEFAULT(Struct) using bn3dlab_default_tiling [[maybe_unused]] = Struct
#define GET_TILING_DATA_WITH_STRUCT(Struct, name, address) Struct name = *reinterpret_cast<const Struct*>(address)
#define GET_TILING_DATA(name, address) GET_TILING_DATA_WITH_STRUCT(bn3dlab_default_tiling, name, address)

namespace AscendC {

constexpr uint64_t RESERVED_WORKSPACE = 16 << 20;  // the system's part, which comes first

inline GM_ADDR GetUserWorkspace(GM_ADDR workspace) { return workspace + RESERVED_WORKSPACE; }

}  // namespace AscendC
