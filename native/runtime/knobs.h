// One field for each knob of the kernel's knobs.toml, under the knob's name.
#pragma once
#include "runtime/abi.h"

namespace bn3dlab {
struct Knobs {
    int64_t BN3DLAB_KNOB_NAMES;
};
}  // namespace bn3dlab
