// The bodies of types.h, tensor.h, log.h, platform.h and context.h, kept out of each project's compile time.
#pragma once

namespace bn3dlab::host {

constexpr size_t kMostErrors = 50;

template <class T, int>
T& lasting() {
    static T value;
    return value;
}
inline auto& errors() { return lasting<std::vector<Json>, 0>(); }
inline auto& estimates() { return lasting<std::vector<std::string>, 0>(); }
inline auto& facts() { return lasting<std::map<std::string, std::string>, 0>(); }

uint64_t fact(const char* key) { return strtoull(facts()[key].c_str(), nullptr, 10); }

void note_estimate(const char* function) {
    if (std::find(estimates().begin(), estimates().end(), function) == estimates().end())
        estimates().push_back(function);
}

void log_error(const char* file, int line, const char* format, ...) {
    char text[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof(text), format, values);
    va_end(values);
    if (errors().size() < kMostErrors)
        errors().push_back({Object{{"file", json(file)}, {"line", json(line)}, {"text", json(text)}}.text()});
}

void explain(const char* file, int line, const char* sentence, std::initializer_list<Text> parts) {
    std::string text;
    for (const Text* part = parts.begin(); *sentence; ++sentence) {
        text += *sentence == '$' && part != parts.end() ? part++->text : std::string(1, *sentence);
    }
    log_error(file, line, "%s", text.c_str());
}

struct Dtype {
    const char* name;
    ge::DataType type;
    int size;
};
#define BN3DLAB_ITEM(name, number, size) {"DT_" #name, ge::DT_##name, size},
constexpr Dtype kDtypes[] = {BN3DLAB_DTYPES(BN3DLAB_ITEM)};
#undef BN3DLAB_ITEM
#define BN3DLAB_ITEM(name) #name,
constexpr const char* kFormats[] = {BN3DLAB_FORMATS(BN3DLAB_ITEM)};
#undef BN3DLAB_ITEM

inline Dtype dtype_row(ge::DataType type) {
    for (const Dtype& row : kDtypes) {
        if (row.type == type) return row;
    }
    return {"DT_UNDEFINED", ge::DT_UNDEFINED, -1};
}

}  // namespace bn3dlab::host

namespace ge {
using namespace bn3dlab::host;

const std::vector<int64_t> UNKNOWN_SHAPE{UNKNOWN_DIM}, UNKNOWN_RANK{UNKNOWN_DIM_NUM};

int GetSizeByDataType(DataType type) { return dtype_row(type).size; }

int64_t GetSizeInBytes(int64_t count, DataType type) {
    const int size = GetSizeByDataType(type);
    if (count < 0 || size < 0) return -1;
    return size > kDataTypeSizeBitOffset ? (count * (size - kDataTypeSizeBitOffset) + 7) / 8 : count * size;
}

std::string TypeUtils::DataTypeToSerialString(DataType type) { return dtype_row(type).name; }
std::string TypeUtils::FormatToSerialString(Format format) { return GetFormatName(format); }

const char* GetFormatName(Format format) { return format < FORMAT_END ? kFormats[format] : "RESERVED"; }

DataType TypeUtils::SerialStringToDataType(const std::string& name) {
    for (const Dtype& row : kDtypes) {
        if (name == row.name) return row.type;
    }
    return DT_UNDEFINED;
}

Format TypeUtils::SerialStringToFormat(const std::string& name) {
    for (int format = 0; format < FORMAT_END; ++format) {
        if (name == kFormats[format]) return static_cast<Format>(format);
    }
    return FORMAT_RESERVED;
}

bool TypeUtils::GetDataTypeLength(DataType type, uint32_t& length) {
    if (GetSizeByDataType(type) < 0) return false;
    length = GetSizeByDataType(type);
    return true;
}

int64_t Shape::GetShapeSize() const {
    int64_t size = !dims_.empty();
    for (int64_t dim : dims_) size *= dim;
    return size;
}

}  // namespace ge

namespace gert {

int64_t Shape::GetShapeSize() const {
    int64_t size = 1;
    for (size_t axis = 0; axis < rank_; ++axis) {
        if (ge::MulOverflow(size, dims_[axis], size)) return kInvalidDimValue;
    }
    return size;
}

size_t RuntimeAttrs::GetAttrNum() const { return values_.size(); }
const void* RuntimeAttrs::At(size_t index) const { return index < values_.size() ? values_[index] : nullptr; }

// An absent output keeps its place, as a tensor of rank 0 with no format.
Tensor* Tensors::At(size_t index) const {
    return index < count && tensors[index].GetStorageFormat() != ge::FORMAT_NULL ? tensors + index : nullptr;
}

Tensor* Tensors::At(size_t parameter, size_t instance) const {
    const AnchorInstanceInfo* place = Parameter(parameter);
    return place && instance < place->count_ ? At(place->start_ + instance) : nullptr;
}

const AnchorInstanceInfo* Tensors::Parameter(size_t parameter) const {
    return parameter < parameter_count ? parameters + parameter : nullptr;
}

fe::PlatFormInfos* ExtendedKernelContext::GetPlatformInfo() const {
    return &bn3dlab::host::lasting<fe::PlatFormInfos, 0>();
}

ge::graphStatus InferDataTypeContext::SetOutputDataType(size_t index, ge::DataType type) {
    Tensor* tensor = node_->outputs_.At(index);
    if (!tensor) return ge::GRAPH_PARAM_INVALID;
    tensor->desc_.dtype_ = type;
    return ge::GRAPH_SUCCESS;
}

}  // namespace gert

namespace Ops::Base {

std::string ToString(ge::DataType type) { return ge::TypeUtils::DataTypeToSerialString(type); }
std::string ToString(ge::Format format) { return ge::TypeUtils::FormatToSerialString(format); }

std::string ToString(const gert::Shape& shape) {
    return bn3dlab::host::json(
        std::vector<int64_t>(&shape[0], &shape[0] + std::min(shape.GetDimNum(), shape.kMaxDimNum)));
}

std::string ToString(const std::vector<const gert::Shape*>& shapes) {
    std::vector<bn3dlab::host::Json> texts;
    for (const gert::Shape* shape : shapes) texts.push_back({ToString(*shape)});
    return json(texts);
}

}  // namespace Ops::Base

namespace fe {
using namespace bn3dlab::host;

uint32_t PlatFormInfos::GetCoreNumByType(const std::string& type) const {
    return fact(type == "VectorCore" ? "vector_core_cnt" : "ai_core_cnt");
}

void PlatFormInfos::GetLocalMemSize(const LocalMemType& type, uint64_t& bytes) const {
    const char* keys[] = {"l0_a_size", "l0_b_size", "l0_c_size", "l1_size", "l2_size", "ub_size", "memory_size"};
    bytes = type < LocalMemType::RESERVED ? fact(keys[static_cast<int>(type)]) : 0;
}

bool PlatFormInfos::GetPlatformRes(const std::string&, const std::string& key, std::string& value) const {
    if (!facts().count(key)) return false;
    value = facts()[key];
    return true;
}

bool PlatFormInfos::GetPlatformRes(const std::string&, std::map<std::string, std::string>& values) const {
    values = facts();
    return true;
}

PlatformInfoManager& PlatformInfoManager::Instance() { return lasting<PlatformInfoManager, 0>(); }

uint32_t PlatformInfoManager::GetPlatformInfoWithOutSocVersion(PlatformInfo& info, OptionalInfo& optional) {
    optional.soc_version = info.str_info.short_soc_version = facts()["Short_SoC_version"];
    info.soc_info.ai_core_cnt = fact("ai_core_cnt");
    info.soc_info.vector_core_cnt = fact("vector_core_cnt");
    info.soc_info.l2_size = fact("l2_size");
    info.ai_core_spec.ub_size = fact("ub_size");
    return 0;
}

}  // namespace fe

namespace platform_ascendc {

uint32_t PlatformAscendC::CalcTschBlockDim(uint32_t slices, uint32_t cubes, uint32_t vectors) const {
    const uint32_t ratio = cubes && cubes <= vectors ? vectors / cubes : 1;
    return (slices + ratio - 1) / ratio;
}

void PlatformAscendC::GetCoreMemSize(const CoreMemType& type, uint64_t& bytes) const {
    fe::PlatFormInfos().GetLocalMemSize(static_cast<fe::LocalMemType>(type), bytes);
    uint64_t kept = type == CoreMemType::UB ? reserved_ : 0;
    // CANN keeps these for its messages between the vector and cube cores.
    if (GetSocVersion() == SocVersion::ASCEND910B && (type == CoreMemType::UB || type == CoreMemType::L1)) kept += 256;
    bytes -= std::min(bytes, kept);
}

PlatformAscendC* PlatformAscendCManager::GetInstance(const char*) {
    static PlatformAscendC platform(nullptr);
    return &platform;
}

}  // namespace platform_ascendc

int32_t gert::TilingContext::GetDeterministic() const { return bn3dlab::host::fact("deterministic"); }
