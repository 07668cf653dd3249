// Status codes, dtypes and formats, with CANN's numbers: tiling keys and tiling data carry them to the kernel.
#pragma once

// clang-format off
// Name, number and size: bytes, or 1000 plus the bits.
#define BN3DLAB_DTYPES(X) \
    X(FLOAT, 0, 4) X(FLOAT16, 1, 2) X(INT8, 2, 1) X(INT32, 3, 4) X(UINT8, 4, 1) X(INT16, 6, 2) X(UINT16, 7, 2) \
    X(UINT32, 8, 4) X(INT64, 9, 8) X(UINT64, 10, 8) X(DOUBLE, 11, 8) X(BOOL, 12, 1) X(STRING, 13, -1) \
    X(DUAL_SUB_INT8, 14, 1) X(DUAL_SUB_UINT8, 15, 1) X(COMPLEX64, 16, 8) X(COMPLEX128, 17, 16) X(QINT8, 18, 1) \
    X(QINT16, 19, 2) X(QINT32, 20, 4) X(QUINT8, 21, 1) X(QUINT16, 22, 2) X(RESOURCE, 23, 8) X(STRING_REF, 24, -1) \
    X(DUAL, 25, 5) X(VARIANT, 26, 8) X(BF16, 27, 2) X(UNDEFINED, 28, -1) X(INT4, 29, 1004) X(UINT1, 30, 1001) \
    X(INT2, 31, 1002) X(UINT2, 32, 1002) X(COMPLEX32, 33, 4) X(HIFLOAT8, 34, 1) X(FLOAT8_E5M2, 35, 1) \
    X(FLOAT8_E4M3FN, 36, 1) X(FLOAT8_E8M0, 37, 1) X(FLOAT6_E3M2, 38, 1006) X(FLOAT6_E2M3, 39, 1006) \
    X(FLOAT4_E2M1, 40, 1004) X(FLOAT4_E1M2, 41, 1004) X(HIFLOAT4, 42, 1004)
// Numbered from 0.
#define BN3DLAB_FORMATS(X) \
    X(NCHW) X(NHWC) X(ND) X(NC1HWC0) X(FRACTAL_Z) X(NC1C0HWPAD) X(NHWC1C0) X(FSR_NCHW) X(FRACTAL_DECONV) \
    X(C1HWNC0) X(FRACTAL_DECONV_TRANSPOSE) X(FRACTAL_DECONV_SP_STRIDE_TRANS) X(NC1HWC0_C04) X(FRACTAL_Z_C04) \
    X(CHWN) X(FRACTAL_DECONV_SP_STRIDE8_TRANS) X(HWCN) X(NC1KHKWHWC0) X(BN_WEIGHT) X(FILTER_HWCK) \
    X(HASHTABLE_LOOKUP_LOOKUPS) X(HASHTABLE_LOOKUP_KEYS) X(HASHTABLE_LOOKUP_VALUE) X(HASHTABLE_LOOKUP_OUTPUT) \
    X(HASHTABLE_LOOKUP_HITS) X(C1HWNCoC0) X(MD) X(NDHWC) X(FRACTAL_ZZ) X(FRACTAL_NZ) X(NCDHW) X(DHWCN) X(NDC1HWC0) \
    X(FRACTAL_Z_3D) X(CN) X(NC) X(DHWNC) X(FRACTAL_Z_3D_TRANSPOSE) X(FRACTAL_ZN_LSTM) X(FRACTAL_Z_G) X(RESERVED) \
    X(ALL) X(NULL) X(ND_RNN_BIAS) X(FRACTAL_ZN_RNN) X(NYUV) X(NYUV_A) X(NCL) X(FRACTAL_Z_WINO) X(C1HWC0) \
    X(FRACTAL_NZ_C0_16) X(FRACTAL_NZ_C0_32) X(FRACTAL_NZ_C0_2) X(FRACTAL_NZ_C0_4) X(FRACTAL_NZ_C0_8) X(END)
// clang-format on

#define BN3DLAB_ITEM(name, number, size) C_DT_##name = number,
enum C_DataType { BN3DLAB_DTYPES(BN3DLAB_ITEM) C_DT_MAX };
#undef BN3DLAB_ITEM
#define BN3DLAB_ITEM(name) C_FORMAT_##name,
enum C_Format { BN3DLAB_FORMATS(BN3DLAB_ITEM) C_FORMAT_MAX = 0xff };
#undef BN3DLAB_ITEM

namespace ge {

#define BN3DLAB_ITEM(name, number, size) DT_##name = number,
enum DataType { BN3DLAB_DTYPES(BN3DLAB_ITEM) DT_MAX };
#undef BN3DLAB_ITEM
#define BN3DLAB_ITEM(name) FORMAT_##name,
enum Format { BN3DLAB_FORMATS(BN3DLAB_ITEM) FORMAT_MAX = 0xff };
#undef BN3DLAB_ITEM

using char_t = char;
using float32_t = float;
using float64_t = double;
using graphStatus = uint32_t;
using Status = uint32_t;

constexpr graphStatus GRAPH_SUCCESS = 0, GRAPH_FAILED = 0xFFFFFFFF, SUCCESS = 0, FAILED = 0xFFFFFFFF;
constexpr graphStatus GRAPH_NOT_CHANGED = 1343242304, GRAPH_PARAM_INVALID = 50331649, PARAM_INVALID = 1343225857;
constexpr graphStatus GRAPH_PARAM_OUT_OF_RANGE = 50331654, GRAPH_NULL_PTR = 50331655;
constexpr int64_t UNKNOWN_DIM = -1, UNKNOWN_DIM_NUM = -2;
constexpr int32_t kDataTypeSizeBitOffset = 1000;
extern const std::vector<int64_t> UNKNOWN_SHAPE, UNKNOWN_RANK;

int GetSizeByDataType(DataType type);
int64_t GetSizeInBytes(int64_t count, DataType type);
inline int32_t GetPrimaryFormat(int32_t format) { return format & 0xff; }
inline int32_t GetSubFormat(int32_t format) { return (format >> 8) & 0xffff; }

template <class A, class B, class Result>
bool MulOverflow(A a, B b, Result& result) {
    return __builtin_mul_overflow(a, b, &result);
}

template <class A, class B, class Result>
bool AddOverflow(A a, B b, Result& result) {
    return __builtin_add_overflow(a, b, &result);
}

class AscendString {
public:
    AscendString(const char* text = "") : text_(text ? text : "") {}
    AscendString(const char* text, size_t length) : text_(text, length) {}
    const char* GetString() const { return text_.c_str(); }
    size_t GetLength() const { return text_.size(); }
    bool operator==(const AscendString& other) const { return text_ == other.text_; }
    bool operator!=(const AscendString& other) const { return text_ != other.text_; }
    bool operator<(const AscendString& other) const { return text_ < other.text_; }

private:
    std::string text_;
};

struct TypeUtils {
    static std::string DataTypeToSerialString(DataType type);
    static std::string FormatToSerialString(Format format);
    static AscendString DataTypeToAscendString(DataType type) { return DataTypeToSerialString(type).c_str(); }
    static AscendString FormatToAscendString(Format format) { return FormatToSerialString(format).c_str(); }
    static DataType SerialStringToDataType(const std::string& name);
    static Format SerialStringToFormat(const std::string& name);
    static Format DataFormatToFormat(const std::string& name) { return SerialStringToFormat(name); }
    static bool GetDataTypeLength(DataType type, uint32_t& length);
};

const char* GetFormatName(Format format);

class Shape {
public:
    Shape() = default;
    explicit Shape(const std::vector<int64_t>& dims) : dims_(dims) {}
    size_t GetDimNum() const { return dims_.size(); }
    int64_t GetDim(size_t axis) const { return axis < dims_.size() ? dims_[axis] : 0; }
    std::vector<int64_t> GetDims() const { return dims_; }
    int64_t GetShapeSize() const;

private:
    std::vector<int64_t> dims_;
};

// Declared so that a file with a graph-mode support check compiles. Nothing here calls such a check.
struct TensorDesc {
    Shape GetShape() const;
    Shape GetOriginShape() const;
    DataType GetDataType() const;
    Format GetFormat() const;
    Format GetOriginFormat() const;
};

struct Operator {
    TensorDesc GetInputDesc(uint32_t index) const;
    TensorDesc GetOutputDesc(uint32_t index) const;
    TensorDesc GetInputDescByName(const char* name) const;
    TensorDesc GetOutputDescByName(const char* name) const;
    TensorDesc GetDynamicInputDesc(const char* name, uint32_t index) const;
    size_t GetInputsSize() const;
    size_t GetOutputsSize() const;
    graphStatus GetName(AscendString& name) const;
    graphStatus GetOpType(AscendString& type) const;
    template <class Name, class Value>
    graphStatus GetAttr(const Name& name, Value& value) const;
};

}  // namespace ge
