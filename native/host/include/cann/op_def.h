// An OpDef only records what it is told. Python lays a chip's settings over the common ones and expands the lists.
#pragma once

namespace bn3dlab::host {

// A JSON object under construction.
class Record {
public:
    void put(const char* key, int64_t value);
    void put(const char* key, float value);
    void put(const char* key, const char* value);
    void put(const char* key, const std::vector<bool>& values);
    void put(const char* key, const std::vector<int64_t>& values);
    void put(const char* key, const std::vector<float>& values);
    void put(const char* key, const std::vector<std::vector<int64_t>>& values);
    void put(const char* key, const std::vector<ge::DataType>& values);
    void put(const char* key, const std::vector<ge::Format>& values);
    // Made on first use, and kept in that order.
    Record& child(const char* group, const char* name);
    void put_child(const char* group, const char* name, const Record& record);
    std::string json() const;

    Record();
    Record(const Record& other);
    Record& operator=(const Record& other);

private:
    struct Content;
    Content* content_;
};

}  // namespace bn3dlab::host

namespace optiling {
using OP_CHECK_FUNC = ge::graphStatus (*)(const ge::Operator&, ge::AscendString&);
struct OpCheckFuncHelper {
    template <class... Any>
    OpCheckFuncHelper(Any&&...) {}
};
}  // namespace optiling
#define FUNC_CHECK_SUPPORTED "check_supported"
#define FUNC_OP_SELECT_FORMAT "op_select_format"

namespace ops {

enum Option { IGNORE, OPTIONAL, REQUIRED, DYNAMIC, VIRTUAL };
enum class FormatCheckOption { DEFAULT, STRICT };
enum class DependScope { ALL, TILING };
enum class FollowType { ALL, DTYPE, FORMAT, SHAPE };
enum class CommentSection { CATEGORY, BRIEF, CONSTRAINTS, RESTRICTIONS, SEE, THIRDPARTYFWKCOMPAT };
enum class ScalarType { UINT64, INT64, UINT32, INT32, UINT16, INT16, UINT8, INT8, FLOAT32, FLOAT16 };

struct ScalarVar {
    template <class Number>
    ScalarVar(ScalarType, Number number) : number(number) {}
    double number;
};

// The classes below add no members to Record, so a child can be seen as any of them.
#define BN3DLAB_PUT(key, value) \
    put(key, value);            \
    return *this

struct OpParamDef : bn3dlab::host::Record {
    using Types = std::vector<ge::DataType>;
    using Formats = std::vector<ge::Format>;
    OpParamDef& ParamType(Option kind) { BN3DLAB_PUT("kind", int64_t{kind}); }
    OpParamDef& DataType(const Types& types) { BN3DLAB_PUT("dtypes", types); }
    OpParamDef& DataTypeList(const Types& types) { BN3DLAB_PUT("any_dtypes", types); }
    OpParamDef& Format(const Formats& formats) { BN3DLAB_PUT("formats", formats); }
    OpParamDef& FormatList(const Formats& formats) { BN3DLAB_PUT("any_formats", formats); }
    OpParamDef& ValueDepend(Option kind, DependScope = {}) { BN3DLAB_PUT("by_value", int64_t{kind != IGNORE}); }
    OpParamDef& Follow(const char* name, FollowType what = FollowType::ALL) {
        if (what == FollowType::ALL || what == FollowType::DTYPE) put("dtypes_of", name);
        if (what == FollowType::ALL || what == FollowType::FORMAT) put("formats_of", name);
        if (what == FollowType::ALL || what == FollowType::SHAPE) put("shape_of", name);
        return *this;
    }
    OpParamDef& To(const char* name) { BN3DLAB_PUT("dtypes_of", name); }
    OpParamDef& To(ge::DataType type) { BN3DLAB_PUT("any_dtypes", Types{type}); }
    OpParamDef& InitValue(uint64_t value) { BN3DLAB_PUT("initial", static_cast<int64_t>(value)); }
    OpParamDef& InitValue(const ScalarVar& value) { BN3DLAB_PUT("initial", std::to_string(value.number).c_str()); }
    OpParamDef& InitValue(const std::vector<ScalarVar>& values) { return InitValue(values.at(0)); }
    OpParamDef& OutputShapeDependOnCompute() { BN3DLAB_PUT("shape_by_kernel", int64_t{1}); }
    OpParamDef& UnknownShapeFormat(const Formats&) { return *this; }
    OpParamDef& DataTypeForBinQuery(const Types&) { return *this; }
    OpParamDef& FormatForBinQuery(const Formats&) { return *this; }
    BN3DLAB_IGNORED(AutoContiguous)
    BN3DLAB_IGNORED(IgnoreContiguous)
    BN3DLAB_IGNORED(Scalar)
    BN3DLAB_IGNORED(ScalarList)
    BN3DLAB_IGNORED(Version)
    BN3DLAB_IGNORED(Comment)
};

#define BN3DLAB_ATTRIBUTE(Name, name, Type, Stored)  \
    OpAttrDef& Name() { BN3DLAB_PUT("type", name); } \
    OpAttrDef& Name(Type value) {                    \
        put("default", static_cast<Stored>(value));  \
        return Name();                               \
    }

struct OpAttrDef : bn3dlab::host::Record {
    OpAttrDef& AttrType(Option kind) { BN3DLAB_PUT("kind", int64_t{kind}); }
    BN3DLAB_ATTRIBUTE(Bool, "bool", bool, int64_t)
    BN3DLAB_ATTRIBUTE(Int, "int", int64_t, int64_t)
    BN3DLAB_ATTRIBUTE(Float, "float", float, float)
    BN3DLAB_ATTRIBUTE(String, "str", const char*, const char*)
    BN3DLAB_ATTRIBUTE(ListBool, "list_bool", std::vector<bool>, decltype(value)&)
    BN3DLAB_ATTRIBUTE(ListInt, "list_int", std::vector<int64_t>, decltype(value)&)
    BN3DLAB_ATTRIBUTE(ListFloat, "list_float", std::vector<float>, decltype(value)&)
    BN3DLAB_ATTRIBUTE(ListListInt, "list_list_int", std::vector<std::vector<int64_t>>, decltype(value)&)
    BN3DLAB_IGNORED(Version)
    BN3DLAB_IGNORED(Comment)
};

struct OpAICoreConfig : bn3dlab::host::Record {
    OpAICoreConfig(const char* = nullptr) {}
    OpParamDef& Input(const char* name) { return static_cast<OpParamDef&>(child("inputs", name)); }
    OpParamDef& Output(const char* name) { return static_cast<OpParamDef&>(child("outputs", name)); }
    OpAICoreConfig& ExtendCfgInfo(const char* key, const char* value) { BN3DLAB_PUT(key, value); }
    BN3DLAB_IGNORED(DynamicCompileStaticFlag)
    BN3DLAB_IGNORED(DynamicFormatFlag)
    BN3DLAB_IGNORED(DynamicRankSupportFlag)
    BN3DLAB_IGNORED(DynamicShapeSupportFlag)
    BN3DLAB_IGNORED(NeedCheckSupportFlag)
    BN3DLAB_IGNORED(PrecisionReduceFlag)
};

struct OpAICoreDef {
    OpAICoreDef& SetTiling(gert::OpImplRegisterV2::TilingKernelFunc function) {
        functions_.Tiling(function);
        return *this;
    }
    OpAICoreDef& AddConfig(const char* soc, const OpAICoreConfig& config = {}) {
        record_.put_child("socs", soc, config);
        return *this;
    }
    BN3DLAB_IGNORED(SetCheckSupport)
    BN3DLAB_IGNORED(GetCheckSupport)
    BN3DLAB_IGNORED(GetOpSelectFormat)
    BN3DLAB_IGNORED(SetOpSelectFormat)
    BN3DLAB_IGNORED(SetOpSupportInfo)
    BN3DLAB_IGNORED(SetOpSpecInfo)
    BN3DLAB_IGNORED(SetParamGeneralize)
    BN3DLAB_IGNORED(LaunchWithZeroEleOutputTensors)

    bn3dlab::host::Record& record_;
    gert::OpImplRegisterV2& functions_;
};

class OpDef {
public:
    explicit OpDef(const char* op_type);
    OpParamDef& Input(const char* name) { return static_cast<OpParamDef&>(core_.record_.child("inputs", name)); }
    OpParamDef& Output(const char* name) { return static_cast<OpParamDef&>(core_.record_.child("outputs", name)); }
    OpAttrDef& Attr(const char* name) { return static_cast<OpAttrDef&>(core_.record_.child("attributes", name)); }
    OpAICoreDef& AICore() { return core_; }
    OpDef& SetInferShape(gert::OpImplRegisterV2::InferShapeKernelFunc function) {
        core_.functions_.InferShape(function);
        return *this;
    }
    OpDef& SetInferDataType(gert::OpImplRegisterV2::InferDataTypeKernelFunc function) {
        core_.functions_.InferDataType(function);
        return *this;
    }
    BN3DLAB_IGNORED(SetInferShapeRange)
    BN3DLAB_IGNORED(FormatMatchMode)
    BN3DLAB_IGNORED(EnableFallBack)
    BN3DLAB_IGNORED(Comment)

private:
    OpAICoreDef core_;
};

#undef BN3DLAB_PUT
#undef BN3DLAB_ATTRIBUTE

}  // namespace ops

namespace bn3dlab::host {
// Run from main, once the constants of every file exist.
int add_definition(const char* op_type, void (*define)());
}  // namespace bn3dlab::host

#define OP_ADD(op_type, ...) \
    static int BN3DLAB_UNIQUE = ::bn3dlab::host::add_definition(#op_type, [] { op_type definition(#op_type); })
#define REGISTER_OP_AICORE_CONFIG(op_type, soc, make) \
    static int BN3DLAB_UNIQUE =                       \
        ::bn3dlab::host::add_definition(#op_type, [] { ::ops::OpDef(#op_type).AICore().AddConfig(#soc, (make)()); })
