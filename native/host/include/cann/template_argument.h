// The host's side of a kernel's template arguments. A tiling key packs them from the lowest bit: an integer as its
// place in the declared values, and the others as they are.
#pragma once

#define ASCENDC_TPL_AIV_ONLY 0
#define ASCENDC_TPL_AIC_ONLY 1
#define ASCENDC_TPL_MIX_AIV_1_0 4
#define ASCENDC_TPL_MIX_AIC_1_0 5
#define ASCENDC_TPL_MIX_AIC_1_1 6
#define ASCENDC_TPL_MIX_AIC_1_2 7
#define ASCENDC_TPL_AICORE 8
#define ASCENDC_TPL_VECTORCORE 9
#define ASCENDC_TPL_MIX_AICORE 10
#define ASCENDC_TPL_MIX_VECTOR_CORE 11
#define ASCENDC_TPL_1_BW 1
#define ASCENDC_TPL_2_BW 2
#define ASCENDC_TPL_4_BW 4
#define ASCENDC_TPL_8_BW 8
#define ASCENDC_TPL_UI_RANGE 0
#define ASCENDC_TPL_UI_LIST 1
#define ASCENDC_TPL_UI_MIX 2
#define ASCENDC_TPL_INPUT(index) (100000000 + (index))
#define ASCENDC_TPL_OUTPUT(index) (900000000 + (index))
constexpr uint64_t INVALID_TILING_KEY = ~uint64_t{0};

namespace bn3dlab::host {

struct TemplateParameter {
    const char *name, *kind;
    uint64_t bits;
    std::initializer_list<uint64_t> values;
};

int add_template(const char* file, std::initializer_list<TemplateParameter> parameters);
int add_selections(const char* file, const char* text);
uint64_t encode_key(const char* file, int line, int declaration, std::initializer_list<uint64_t> arguments);

}  // namespace bn3dlab::host

#define ASCENDC_TPL_DTYPE_DECL(name, ...)   \
    {                                       \
        #name, "number", 8, { __VA_ARGS__ } \
    }
#define ASCENDC_TPL_FORMAT_DECL(name, ...)  \
    {                                       \
        #name, "number", 8, { __VA_ARGS__ } \
    }
#define ASCENDC_TPL_KERNEL_TYPE_DECL(name, ...) \
    {                                           \
        #name, "number", 8, { __VA_ARGS__ }     \
    }
#define ASCENDC_TPL_BOOL_DECL(name, ...)    \
    {                                       \
        #name, "number", 1, { __VA_ARGS__ } \
    }
#define ASCENDC_TPL_DATATYPE_DECL(name, ...) \
    {                                        \
        #name, "type", 8, { __VA_ARGS__ }    \
    }
#define ASCENDC_TPL_UINT_DECL(name, bits, ...) \
    {                                          \
        #name, "place", bits, { __VA_ARGS__ }  \
    }
#define ASCENDC_TPL_ARGS_DECL(op_type, ...) \
    static const int bn3dlab_template = ::bn3dlab::host::add_template(__FILE__, {__VA_ARGS__})

// The selections name the kernel's types, so they are kept as text, with their macros expanded.
#define BN3DLAB_TEXT(...) #__VA_ARGS__
#define ASCENDC_TPL_SEL(...) \
    static int BN3DLAB_UNIQUE = ::bn3dlab::host::add_selections(__FILE__, BN3DLAB_TEXT(__VA_ARGS__))

#define GET_TPL_TILING_KEY(...) ::bn3dlab::host::encode_key(__FILE__, __LINE__, bn3dlab_template, {__VA_ARGS__})
#define ASCENDC_TPL_SEL_PARAM(context, ...) (context)->SetTilingKey(GET_TPL_TILING_KEY(__VA_ARGS__))
