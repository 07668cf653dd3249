// BEGIN_TILING_DATA_DEF. A number lies at a multiple of its size; a nested struct starts, and every struct ends, at a
// multiple of 8 bytes.
#pragma once

namespace bn3dlab::host {

// The kernel cannot see the host's aliases and enumerations, so its copy of a struct has the plain types.
const char* number_type(bool floating, bool is_signed, size_t bytes);
template <class T>
const char* type_name() {
    if constexpr (std::is_enum_v<T>) {
        return type_name<std::underlying_type_t<T>>();
    } else {
        return std::is_same_v<T, bool> ? "bool"
                                       : number_type(std::is_floating_point_v<T>, std::is_signed_v<T>, sizeof(T));
    }
}

int add_struct(const char* file, std::string (*describe)());
int add_struct_use(const char* op_type_and_key, const char* name);

}  // namespace bn3dlab::host

namespace optiling {

class TilingDef {
public:
    void SaveToBuffer(void* buffer, size_t capacity);
    size_t GetDataSize() const { return data_size_; }
    const char* GetTilingClassName() const { return class_name_; }
    // From now on the setters write there.
    void SetDataPtr(void* data);
    std::string Describe_() const;

protected:
    TilingDef();
    size_t Place_(const char* type, const char* name, size_t item_bytes, size_t count);
    size_t Place_(const char* name, TilingDef& inner);
    void Close_(const char* name, void* data);

    uint8_t* data_ptr_ = nullptr;
    size_t data_size_ = 0;
    const char* class_name_ = "";

private:
    struct Layout;
    Layout* layout_;
};

}  // namespace optiling

#define BEGIN_TILING_DATA_DEF(name)                                                              \
    class name : public ::optiling::TilingDef {                                                  \
        static std::string DescribeNew_() { return name().Describe_(); }                         \
        static inline const int declared_ = ::bn3dlab::host::add_struct(__FILE__, DescribeNew_); \
                                                                                                 \
    public:                                                                                      \
        name() { Close_(#name, nullptr); }                                                       \
        explicit name(void* data) { Close_(#name, data); }

#define TILING_DATA_FIELD_DEF(type, name)                         \
public:                                                           \
    void set_##name(type value) {                                 \
        name##_ = value;                                          \
        memcpy(data_ptr_ + name##_offset_, &value, sizeof(type)); \
    }                                                             \
    type get_##name() const { return name##_; }                   \
                                                                  \
private:                                                          \
    type name##_ = {};                                            \
    size_t name##_offset_ = Place_(::bn3dlab::host::type_name<type>(), #name, sizeof(type), 0);

#define TILING_DATA_FIELD_DEF_ARR(type, count, name)                                               \
public:                                                                                            \
    void set_##name(const type* values) { memmove(get_##name(), values, (count) * sizeof(type)); } \
    type* get_##name() const { return reinterpret_cast<type*>(data_ptr_ + name##_offset_); }       \
                                                                                                   \
private:                                                                                           \
    size_t name##_offset_ = Place_(::bn3dlab::host::type_name<type>(), #name, sizeof(type), count);

#define TILING_DATA_FIELD_DEF_STRUCT(type, name) \
public:                                          \
    type name;                                   \
                                                 \
private:                                         \
    size_t name##_offset_ = Place_(#name, name);

// clang-format off
#define END_TILING_DATA_DEF };
// clang-format on

#define REGISTER_TILING_DATA_CLASS(op_type, name) \
    static int BN3DLAB_UNIQUE = ::bn3dlab::host::add_struct_use(#op_type, #name);
