// The vector-core part of the AscendC API, for the host. A name that is missing here is not emulated.
#pragma once
#include "emulator/copies.h"
#include "emulator/language.h"
#include "emulator/pipe.h"
#include "emulator/project.h"
#include "emulator/tensor_compute.h"

#if __NPU_ARCH__ == 3510
#include "emulator/register_compute.h"
#include "emulator/register_moves.h"
#endif
