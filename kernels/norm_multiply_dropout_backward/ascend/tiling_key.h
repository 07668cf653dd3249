// The kernel's template arguments, and the instances that exist.
#pragma once
#if defined(ASCENDC_TPL_PRE) || defined(ASCENDC_TPL_KERNEL)  // set by the build of a vendor's operator project
#include "ascendc/host_api/tiling/template_argument.h"
#else
#include "include/template_argument.h"
#endif

ASCENDC_TPL_ARGS_DECL(NormMultiplyDropoutBackward, ASCENDC_TPL_DATATYPE_DECL(T, C_DT_FLOAT, C_DT_FLOAT16, C_DT_BF16),
                      ASCENDC_TPL_BOOL_DECL(isNeedDrop, 0, 1));

ASCENDC_TPL_SEL(ASCENDC_TPL_ARGS_SEL(ASCENDC_TPL_DATATYPE_SEL(T, C_DT_FLOAT, C_DT_FLOAT16, C_DT_BF16),
                                     ASCENDC_TPL_BOOL_SEL(isNeedDrop, 0, 1)));
