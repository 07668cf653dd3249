// The sizes that the vendor's operator library gives its kernels.
#pragma once
#include "../kernel_operator.h"

namespace Ops::Base {

constexpr uint32_t GetUbBlockSize() { return bn3dlab::emu::kBlock; }
constexpr uint32_t GetVRegSize() { return bn3dlab::emu::kVector; }

}  // namespace Ops::Base
