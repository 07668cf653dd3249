// The vector-core part of the AscendC API, for the host. A name that is missing here is not emulated.
#pragma once
#include "emulator/copies.h"
#include "emulator/cores.h"
#include "emulator/filling.h"
#include "emulator/intrinsics.h"
#include "emulator/math.h"
#include "emulator/modes.h"
#include "emulator/normalising.h"
#include "emulator/pipe.h"
#include "emulator/project.h"
#include "emulator/rearranging.h"
#include "emulator/rows.h"
#include "emulator/row_steps.h"
#include "emulator/scalars.h"
#include "emulator/sorting.h"
#include "emulator/tensor_compute.h"
#include "emulator/tensor_lists.h"
#include "emulator/tensor_reduce.h"
#include "emulator/tensor_select.h"

#if __NPU_ARCH__ == 3510
#include "emulator/random.h"
#include "emulator/register_compute.h"
#include "emulator/register_lanes.h"
#include "emulator/register_moves.h"
#include "emulator/register_pairs.h"
#include "emulator/simt.h"
#endif
