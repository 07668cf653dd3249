// Keeps what a project declares: the bodies of registry.h, op_def.h, tiling_data.h and template_argument.h.
#pragma once

namespace bn3dlab::host {

struct KeyField {
    const char* name;
    bool by_place;
    uint64_t bits;
    std::vector<uint64_t> values;
};

struct Declared {
    std::vector<std::pair<std::string, void (*)()>> definitions;
    std::map<std::string, Record> records;
    std::vector<std::pair<const char*, std::string (*)()>> structs;
    Object struct_uses, selections;
    std::vector<std::vector<KeyField>> templates;
    std::vector<Json> template_texts;
    std::map<uint64_t, int> template_of_key;
};
inline Declared& declared() { return lasting<Declared, 0>(); }

int add_definition(const char* op_type, void (*define)()) {
    declared().definitions.emplace_back(op_type, define);
    return 0;
}

struct Record::Content {
    struct Child {
        std::string group, name;
        Record* record;
    };
    Object values;
    std::vector<Child> children;
};

Record::Record() : content_(new Content) {}
Record::Record(const Record& other) : Record() { *this = other; }

Record& Record::operator=(const Record& other) {
    *content_ = *other.content_;
    for (auto& child : content_->children) child.record = new Record(*child.record);
    return *this;
}

void Record::put(const char* key, int64_t value) { content_->values.set(key, host::json(value)); }
void Record::put(const char* key, float value) { content_->values.set(key, host::json(value)); }
void Record::put(const char* key, const char* value) { content_->values.set(key, host::json(value ? value : "")); }
void Record::put(const char* key, const std::vector<bool>& values) { content_->values.set(key, host::json(values)); }
void Record::put(const char* key, const std::vector<int64_t>& values) { content_->values.set(key, host::json(values)); }
void Record::put(const char* key, const std::vector<float>& values) { content_->values.set(key, host::json(values)); }
void Record::put(const char* key, const std::vector<std::vector<int64_t>>& values) {
    content_->values.set(key, host::json(values));
}
void Record::put(const char* key, const std::vector<ge::DataType>& values) {
    content_->values.set(key, host::json(values));
}
void Record::put(const char* key, const std::vector<ge::Format>& values) {
    content_->values.set(key, host::json(values));
}
void Record::put_child(const char* group, const char* name, const Record& record) { child(group, name) = record; }

Record& Record::child(const char* group, const char* name) {
    for (const auto& child : content_->children) {
        if (child.group == group && child.name == name) return *child.record;
    }
    content_->children.push_back({group, name, new Record});
    return *content_->children.back().record;
}

std::string Record::json() const {
    Object all = content_->values;
    for (const char* group : {"inputs", "outputs", "attributes", "socs"}) {
        Object members;
        for (const auto& child : content_->children) {
            if (child.group == group) members.set(child.name, child.record->json());
        }
        all.set(group, members.text());
    }
    return all.text();
}

const char* number_type(bool floating, bool is_signed, size_t bytes) {
    if (floating) return bytes == 4 ? "float" : "double";
    const char* names[] = {"uint8_t", "uint16_t", "uint32_t", "uint64_t"};
    return names[__builtin_ctz(bytes)] + is_signed;  // without the u
}

int add_struct(const char* file, std::string (*describe)()) {
    declared().structs.emplace_back(file, describe);
    return 0;
}

int add_struct_use(const char* op_type_and_key, const char* name) {
    declared().struct_uses.set(op_type_and_key, json(name));
    return 0;
}

// A list; or a count of ranges and their ends, and for a mixture a list after those.
inline std::vector<uint64_t> listed(const std::vector<uint64_t>& given) {
    if (given.at(0) == ASCENDC_TPL_UI_LIST) return {given.begin() + 1, given.end()};
    std::vector<uint64_t> values;
    const size_t end = 2 + 2 * given.at(1);
    for (size_t at = 2; at < end; at += 2) {
        for (uint64_t value = given.at(at); value <= given.at(at + 1); ++value) values.push_back(value);
    }
    if (given[0] == ASCENDC_TPL_UI_MIX) values.insert(values.end(), given.begin() + end, given.end());
    return values;
}

int add_template(const char* file, std::initializer_list<TemplateParameter> parameters) {
    std::vector<KeyField> fields;
    std::vector<Json> texts;
    for (const auto& [name, kind, bits, values] : parameters) {
        const bool by_place = !strcmp(kind, "place");
        fields.push_back({name, by_place, bits, by_place ? listed(values) : std::vector<uint64_t>(values)});
        texts.push_back({Object{
            {"name", json(name)}, {"kind", json(kind)}, {"bits", json(bits)}, {"values", json(fields.back().values)}}
                             .text()});
    }
    declared().templates.push_back(fields);
    declared().template_texts.push_back({Object{{"file", json(file)}, {"fields", json(texts)}}.text()});
    return declared().templates.size() - 1;
}

int add_selections(const char* file, const char* text) {
    declared().selections.set(file, json(text));
    return 0;
}

uint64_t encode_key(const char* file, int line, int declaration, std::initializer_list<uint64_t> arguments) {
    uint64_t key = 0, shift = 0;
    const uint64_t* argument = arguments.begin();
    for (const KeyField& field : declared().templates.at(declaration)) {
        if (argument == arguments.end()) break;
        uint64_t code = *argument++;
        if (field.by_place) {
            const auto place = std::find(field.values.begin(), field.values.end(), code);
            if (place == field.values.end()) {
                explain(file, line, "$ is not a declared value of the template argument $", {code, field.name});
                return INVALID_TILING_KEY;
            }
            code = place - field.values.begin();
        }
        if (shift + field.bits > 64) {
            log_error(file, line, "the template arguments need more than the 64 bits of a tiling key");
            return INVALID_TILING_KEY;
        }
        key |= code << shift;
        shift += field.bits;
    }
    declared().template_of_key[key] = declaration;
    return key;
}

}  // namespace bn3dlab::host

namespace gert {

OpImplRegisterV2& OpImplRegisterV2::Of(const char* op_type) {
    return bn3dlab::host::lasting<std::map<std::string, OpImplRegisterV2>, 0>()[op_type];
}

OpImplRegisterV2& OpImplRegisterV2::InputsDataDependency(Indices inputs) {
    by_value_.insert(by_value_.end(), inputs);
    return *this;
}

OpImplRegisterV2& OpImplRegisterV2::InferOutDataTypeSameWithFirstInput() {
    return InferDataType([](InferDataTypeContext* context) {
        for (size_t index = 0; index < context->GetComputeNodeOutputNum(); ++index) {
            context->SetOutputDataType(index, context->GetInputDataType(0));
        }
        return ge::GRAPH_SUCCESS;
    });
}

}  // namespace gert

ops::OpDef::OpDef(const char* op_type)
    : core_{bn3dlab::host::declared().records[op_type], gert::OpImplRegisterV2::Of(op_type)} {}

namespace optiling {
using namespace bn3dlab::host;

struct TilingDef::Layout {
    struct Field {
        const char *type, *name;
        size_t offset, bytes, count;
        TilingDef* inner;
    };
    std::vector<Field> fields;
    bool borrowed = false;
};

inline size_t aligned(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

TilingDef::TilingDef() : layout_(new Layout) {}

size_t TilingDef::Place_(const char* type, const char* name, size_t item_bytes, size_t count) {
    const size_t offset = aligned(data_size_, item_bytes), bytes = item_bytes * std::max<size_t>(count, 1);
    layout_->fields.push_back({type, name, offset, bytes, count, nullptr});
    data_size_ = offset + bytes;
    return offset;
}

size_t TilingDef::Place_(const char* name, TilingDef& inner) {
    const size_t offset = aligned(data_size_, 8);
    layout_->fields.push_back({inner.class_name_, name, offset, inner.data_size_, 0, &inner});
    data_size_ = offset + inner.data_size_;
    return offset;
}

void TilingDef::Close_(const char* name, void* data) {
    class_name_ = name;
    data_size_ = aligned(data_size_, 8);
    SetDataPtr(data ? data : new uint64_t[data_size_ / 8]());
    layout_->borrowed = data;
}

void TilingDef::SetDataPtr(void* data) {
    data_ptr_ = static_cast<uint8_t*>(data);
    layout_->borrowed = true;
    for (const auto& field : layout_->fields) {
        if (field.inner) field.inner->SetDataPtr(data_ptr_ + field.offset);
    }
}

// As in CANN, a struct that lies in other memory is taken as saved.
void TilingDef::SaveToBuffer(void* buffer, size_t capacity) {
    if (!layout_->borrowed) memcpy_s(buffer, capacity, data_ptr_, data_size_);
}

std::string TilingDef::Describe_() const {
    std::vector<Json> fields;
    for (const auto& field : layout_->fields) {
        fields.push_back({Object{{"type", json(field.type)},
                                 {"name", json(field.name)},
                                 {"offset", json(field.offset)},
                                 {"bytes", json(field.bytes)},
                                 {"count", json(field.count)}}
                              .text()});
    }
    return Object{{"name", json(class_name_)}, {"bytes", json(data_size_)}, {"fields", json(fields)}}.text();
}

}  // namespace optiling
