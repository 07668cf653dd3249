// y = x * gain * alpha + bias, with one gain and one bias for each column.
#include "register/op_def_registry.h"

namespace ops {
class RowGain : public OpDef {
public:
    explicit RowGain(const char* name) : OpDef(name) {
        Input("x").ParamType(REQUIRED).DataType({ge::DT_FLOAT, ge::DT_FLOAT16}).Format({ge::FORMAT_ND, ge::FORMAT_ND});
        Input("gain")
            .ParamType(REQUIRED)
            .DataType({ge::DT_FLOAT, ge::DT_FLOAT16})
            .Format({ge::FORMAT_ND, ge::FORMAT_ND});
        Input("bias")
            .ParamType(OPTIONAL)
            .DataType({ge::DT_FLOAT, ge::DT_FLOAT16})
            .Format({ge::FORMAT_ND, ge::FORMAT_ND});
        Output("y").ParamType(REQUIRED).DataType({ge::DT_FLOAT, ge::DT_FLOAT16}).Format({ge::FORMAT_ND, ge::FORMAT_ND});
        Attr("alpha").AttrType(OPTIONAL).Float(1.0);
        AICore().AddConfig("ascend910b");
        AICore().AddConfig("ascend950");
    }
};
OP_ADD(RowGain);
}  // namespace ops
