// What a direct launch lacks, and the emulator's headers have for the sake of operator projects.
#include "kernel_operator.h"

#undef BN3DLAB_CHIP
#undef GET_TILING_DATA
#undef GET_TILING_DATA_WITH_STRUCT

// CANN's kernel_type.h has enumerators here, and not macros.
#undef DT_FLOAT
#undef DT_FLOAT16
#undef DT_INT8
#undef DT_INT32
#undef DT_BF16
#undef FORMAT_NCHW
#undef FORMAT_NHWC
#undef FORMAT_ND
namespace AscendC {
enum { DT_FLOAT, DT_FLOAT16, DT_INT8, DT_INT32, DT_BF16 = 26 };
enum { FORMAT_NCHW, FORMAT_NHWC, FORMAT_ND };
}  // namespace AscendC
