// Errors are kept, as the reason for a refusal. Lower levels are off, as by default, so their arguments are not
// evaluated.
#pragma once

namespace bn3dlab::host {

struct Text {
    Text(const char* text) : text(text ? text : "nil") {}
    Text(const std::string& text) : text(text) {}
    Text(long long number) : text(std::to_string(number)) {}
    Text(int number) : text(std::to_string(number)) {}
    Text(long number) : text(std::to_string(number)) {}
    Text(unsigned number) : text(std::to_string(number)) {}
    Text(unsigned long number) : text(std::to_string(number)) {}
    std::string text;
};

void log_error(const char* file, int line, const char* format, ...);
// Each $ of `sentence` takes the next part.
void explain(const char* file, int line, const char* sentence, std::initializer_list<Text> parts);

}  // namespace bn3dlab::host

namespace Ops::Base {

inline const char* GetSafeStr(const char* text) { return text; }
inline const char* GetSafeStr(const std::string& text) { return text.c_str(); }
inline uint64_t GetTid() { return 0; }
template <class Source>
std::string GetOpInfo(const Source& source) {
    if constexpr (std::is_convertible_v<Source, bn3dlab::host::Text>) {
        return bn3dlab::host::Text(source).text;
    } else {
        return source ? source->GetNodeName() : "nil";
    }
}

std::string ToString(ge::DataType type);
std::string ToString(ge::Format format);
std::string ToString(const gert::Shape& shape);
std::string ToString(const std::vector<const gert::Shape*>& shapes);

}  // namespace Ops::Base

#define DLOG_DEBUG 0
#define DLOG_INFO 1
#define DLOG_WARN 2
#define DLOG_ERROR 3
#define DLOG_TYPE_DEBUG 0
constexpr int32_t OP_MODULE_ID = 63, OP = OP_MODULE_ID;
inline int32_t CheckLogLevel(int32_t, int32_t level) { return level == DLOG_ERROR; }
constexpr auto AlogCheckDebugLevel = CheckLogLevel;

// The vendor's CMake defines these.
#define OP_SUBMOD_NAME "OPS"
#define OPS_UTILS_LOG_SUB_MOD_NAME "OP_TILING"
#define OPS_UTILS_LOG_PACKAGE_TYPE ""

// clang-format off
#define likely(x) __builtin_expect(!!(x), 1)
#define unlikely(x) __builtin_expect(!!(x), 0)
#define BN3DLAB_SILENT(...) do {} while (0)
#define BN3DLAB_EXPLAIN(sentence, ...) ::bn3dlab::host::explain(__FILE__, __LINE__, sentence, {__VA_ARGS__})
#define OP_LOGE(op, ...) ::bn3dlab::host::log_error(__FILE__, __LINE__, __VA_ARGS__)
#define OP_LOGE_WITHOUT_REPORT(op, ...) ::bn3dlab::host::log_error(__FILE__, __LINE__, __VA_ARGS__)
#define OP_LOGE_LIBOPAPI_REPORT OP_LOGE_WITHOUT_REPORT
#define D_OP_LOGE OP_LOGE_WITHOUT_REPORT
#define OP_LOGD BN3DLAB_SILENT
#define OP_LOGI BN3DLAB_SILENT
#define OP_LOGW BN3DLAB_SILENT
#define D_OP_LOGD BN3DLAB_SILENT
#define D_OP_LOGI BN3DLAB_SILENT
#define D_OP_LOGW BN3DLAB_SILENT
#define OpLogSub BN3DLAB_SILENT
#define OpLogErrSub(module, level, ...) OP_LOGE_WITHOUT_REPORT(__VA_ARGS__)
#define DlogRecord(module, level, ...) ((level) == DLOG_ERROR ? OP_LOGE_WITHOUT_REPORT(, __VA_ARGS__) : void())
#define AlogRecord(module, type, ...) DlogRecord(module, __VA_ARGS__)
#define REPORT_INNER_ERR_MSG BN3DLAB_SILENT
#define REPORT_PREDEFINED_ERR_MSG BN3DLAB_SILENT

#define OP_CHECK_IF(condition, log, leave) do { if (condition) { log; leave; } } while (0)
#define OP_CHECK_NULL_WITH_CONTEXT(context, pointer) \
    do { if ((pointer) == nullptr) { D_OP_LOGE(, "%s is nullptr", #pointer); return ge::GRAPH_FAILED; } } while (0)

#define OP_LOGE_WITH_INVALID_INPUT(op, ...) BN3DLAB_EXPLAIN("input $ is missing or empty", __VA_ARGS__)
#define OP_LOGE_WITH_INVALID_INPUT_SHAPE(op, ...) BN3DLAB_EXPLAIN("the shape of input $ is $, and should be $", __VA_ARGS__)
#define OP_LOGE_WITH_INVALID_INPUT_SHAPESIZE(op, ...) BN3DLAB_EXPLAIN("the size of input $ is $, and should be $", __VA_ARGS__)
#define OP_LOGE_WITH_INVALID_ATTR(op, ...) BN3DLAB_EXPLAIN("the attribute $ is $, and should be $", __VA_ARGS__)
#define OP_LOGE_WITH_INVALID_ATTR_SIZE(op, ...) BN3DLAB_EXPLAIN("the length of attribute $ is $, and should be $", __VA_ARGS__)
#define OP_LOGE_WITH_INVALID_INPUT_FORMAT(op, ...) BN3DLAB_EXPLAIN("the format of $ is $, and should be $", __VA_ARGS__)
#define OP_LOGE_WITH_INVALID_INPUT_DTYPE(op, ...) BN3DLAB_EXPLAIN("the dtype of $ is $, and should be $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_SHAPE(op, ...) BN3DLAB_EXPLAIN("the shape of $ is $, and should be $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_SHAPE_WITH_REASON(op, ...) BN3DLAB_EXPLAIN("the shape of $ is $: $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_SHAPES_WITH_REASON(op, ...) BN3DLAB_EXPLAIN("the shapes of $ are $: $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_SHAPEDIM(op, ...) BN3DLAB_EXPLAIN("the rank of $ is $, and should be $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_SHAPEDIM_WITH_REASON(op, ...) BN3DLAB_EXPLAIN("the rank of $ is $: $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_SHAPEDIMS_WITH_REASON(op, ...) BN3DLAB_EXPLAIN("the ranks of $ are $: $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_SHAPESIZE(op, ...) BN3DLAB_EXPLAIN("the size of $ is $, and should be $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_SHAPESIZE_WITH_REASON(op, ...) BN3DLAB_EXPLAIN("the size of $ is $: $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_SHAPESIZES_WITH_REASON(op, ...) BN3DLAB_EXPLAIN("the sizes of $ are $: $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_FORMAT(op, ...) BN3DLAB_EXPLAIN("the format of $ is $, and should be $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_FORMAT_WITH_REASON(op, ...) BN3DLAB_EXPLAIN("the format of $ is $: $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_FORMATS_WITH_REASON(op, ...) BN3DLAB_EXPLAIN("the formats of $ are $: $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_DTYPE(op, ...) BN3DLAB_EXPLAIN("the dtype of $ is $, and should be $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_DTYPE_WITH_REASON(op, ...) BN3DLAB_EXPLAIN("the dtype of $ is $: $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_DTYPES_WITH_REASON(op, ...) BN3DLAB_EXPLAIN("the dtypes of $ are $: $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_TENSORNUM(op, ...) BN3DLAB_EXPLAIN("the tensor count of $ is $, and should be $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_TENSORNUMS_WITH_REASON(op, ...) BN3DLAB_EXPLAIN("the tensor counts of $ are $: $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_VALUE(op, ...) BN3DLAB_EXPLAIN("the value of $ is $, and should be $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_VALUE_WITH_REASON(op, ...) BN3DLAB_EXPLAIN("the value of $ is $: $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_VALUES_WITH_REASON(op, ...) BN3DLAB_EXPLAIN("the values of $ are $: $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_LISTSIZE(op, ...) BN3DLAB_EXPLAIN("the length of $ is $, and should be $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_LISTSIZE_WITH_REASON(op, ...) BN3DLAB_EXPLAIN("the length of $ is $: $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_STRIDE(op, ...) BN3DLAB_EXPLAIN("the stride of $ is $, and should be $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_ARGUMENT_WITH_REASON(op, ...) BN3DLAB_EXPLAIN("$ is invalid: $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_CONFIGS_WITH_REASON(op, ...) BN3DLAB_EXPLAIN("in $, $ are $: $", __VA_ARGS__)
#define OP_LOGE_FOR_FILE_PATH(op, ...) BN3DLAB_EXPLAIN("$: $", __VA_ARGS__)
#define OP_LOGE_FOR_FILE_OPEN OP_LOGE_FOR_FILE_PATH
#define OP_LOGE_FOR_FILE_PARSE OP_LOGE_FOR_FILE_PATH
#define OP_LOGE_FOR_INVALID_GRAPH_NODE(op, ...) BN3DLAB_EXPLAIN("$", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_CONFIG(op, ...) BN3DLAB_EXPLAIN("in $, $ is $, and should be $", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_CONFIG_WITH_REASON(op, ...) BN3DLAB_EXPLAIN("in $, $ is $: $", __VA_ARGS__)
// clang-format on
