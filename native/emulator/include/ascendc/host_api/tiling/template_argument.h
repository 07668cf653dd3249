// The lists of a kernel's template arguments. They tell the build which instances to make, and the kernel nothing.
#pragma once
#include "../../../emulator/project.h"

#define ASCENDC_TPL_ARGS_DECL(...)
#define ASCENDC_TPL_SEL(...)

#define ASCENDC_TPL_1_BW 1
#define ASCENDC_TPL_2_BW 2
#define ASCENDC_TPL_4_BW 4
#define ASCENDC_TPL_8_BW 8
#define ASCENDC_TPL_UI_RANGE 0
#define ASCENDC_TPL_UI_LIST 1
#define ASCENDC_TPL_UI_MIX 2
#define ASCENDC_TPL_AIV_ONLY 0
#define ASCENDC_TPL_MIX_AIV_1_0 4

template <int dtype>
struct TypeFromId {
    using type = void;
};
#define BN3DLAB_TYPE(dtype, Type) \
    template <>                   \
    struct TypeFromId<dtype> {    \
        using type = Type;        \
    }
BN3DLAB_TYPE(DT_FLOAT, float);
BN3DLAB_TYPE(DT_FLOAT16, half);
BN3DLAB_TYPE(DT_BF16, bfloat16_t);
BN3DLAB_TYPE(DT_DOUBLE, double);
BN3DLAB_TYPE(DT_BOOL, bool);
BN3DLAB_TYPE(DT_INT8, int8_t);
BN3DLAB_TYPE(DT_UINT8, uint8_t);
BN3DLAB_TYPE(DT_INT16, int16_t);
BN3DLAB_TYPE(DT_UINT16, uint16_t);
BN3DLAB_TYPE(DT_INT32, int32_t);
BN3DLAB_TYPE(DT_UINT32, uint32_t);
BN3DLAB_TYPE(DT_INT64, int64_t);
BN3DLAB_TYPE(DT_UINT64, uint64_t);
#undef BN3DLAB_TYPE
