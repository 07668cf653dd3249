// The macros of a tiling-key header, for builds outside the vendor's operator project. They give the same keys, at
// compile time: each argument's value in its own bits, the first argument lowest.
#pragma once
#include <stdint.h>

namespace bn3dlab::keys {

constexpr int kMost = 8;  // arguments, values of one, and selections
constexpr int64_t kInvalid = -1;

struct Argument {
    int bits = 0;
    uint64_t values = 0;  // a bit for each
};
struct Arguments {
    Argument list[kMost];
};
struct Selections {
    Arguments list[kMost];
};

template <class... Values>
constexpr Argument argument(int bits, Values... values) {
    return {bits, ((uint64_t{1} << values) | ...)};
}

// kInvalid unless the values are declared, and selected together.
template <class... Values>
constexpr int64_t encode(const Arguments& declared, const Selections& selections, Values... given) {
    const int64_t values[] = {given...};
    for (const Arguments& selected : selections.list) {
        int64_t key = 0;
        for (int n = sizeof...(given) - 1; n >= 0 && key != kInvalid; --n) {
            const bool listed = (declared.list[n].values & selected.list[n].values) >> values[n] & 1;
            key = listed ? key << declared.list[n].bits | values[n] : kInvalid;
        }
        if (key != kInvalid) return key;
    }
    return kInvalid;
}

}  // namespace bn3dlab::keys

// The dtypes' names stand for enumerators in the vendor's headers, so they are no macros here.
namespace bn3dlab {
constexpr int64_t C_DT_FLOAT = 0, C_DT_FLOAT16 = 1, C_DT_BF16 = 27;
}

#define ASCENDC_TPL_DATATYPE_DECL(name, ...) keys::argument(8, __VA_ARGS__)
#define ASCENDC_TPL_BOOL_DECL(name, ...) keys::argument(1, __VA_ARGS__)
#define ASCENDC_TPL_DATATYPE_SEL ASCENDC_TPL_DATATYPE_DECL
#define ASCENDC_TPL_BOOL_SEL ASCENDC_TPL_BOOL_DECL
#define ASCENDC_TPL_ARGS_SEL(...) \
    keys::Arguments {             \
        {                         \
            __VA_ARGS__           \
        }                         \
    }
#define ASCENDC_TPL_ARGS_DECL(name, ...)                \
    namespace bn3dlab {                                 \
    constexpr keys::Arguments kDeclared{{__VA_ARGS__}}; \
    }                                                   \
    static_assert(true)
#define ASCENDC_TPL_SEL(...)                             \
    namespace bn3dlab {                                  \
    constexpr keys::Selections kSelected{{__VA_ARGS__}}; \
    }                                                    \
    static_assert(true)
#define GET_TPL_TILING_KEY(...) ::bn3dlab::keys::encode(::bn3dlab::kDeclared, ::bn3dlab::kSelected, __VA_ARGS__)
