// REG_OP, for tiling that includes the graph prototype. The OpDef says the same, so nothing is kept.
#pragma once

namespace bn3dlab::host {
struct Prototype {
    constexpr Prototype Next() const { return {}; }
};
}  // namespace bn3dlab::host

#define REG_OP(op_type) static constexpr auto BN3DLAB_UNIQUE = ::bn3dlab::host::Prototype()
#define INPUT(...) Next()
#define OPTIONAL_INPUT(...) Next()
#define DYNAMIC_INPUT(...) Next()
#define OUTPUT(...) Next()
#define DYNAMIC_OUTPUT(...) Next()
#define ATTR(...) Next()
#define REQUIRED_ATTR(...) Next()
#define DATATYPE(...) Next()
#define OP_END_FACTORY_REG(op_type) Next();
