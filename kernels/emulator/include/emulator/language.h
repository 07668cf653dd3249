// What the vendor's compiler builds in: qualifiers, launches and vector functions. Every source gets this first.
// `<<<>>>` and `__simd_vf__` are not macros: the build rewrites them into launcher() and VectorScope.
#pragma once
#include <stdio.h>

#include "abi.h"
#include "numbers.h"

#define __global__
#define __vector__
#define __aicore__
#define __host__
#define __host_aicore__
#define __gm__
#define __ubuf__
#define __local_mem__
#define __simd_callee__
#define __forceinline__ inline
#define __VEC_SCOPE__ if (::bn3dlab::emu::VectorScope bn3dlab_scope{"__VEC_SCOPE__"}; true)
#define GM_ADDR uint8_t*
#define ASCEND_IS_AIV constexpr(true)
#define ASCEND_IS_AIC constexpr(false)
#define KERNEL_TASK_TYPE_DEFAULT(type) static_assert(type == KERNEL_TYPE_AIV_ONLY)

// Ends the parameters of every API call.
#define BN3DLAB_SITE ::bn3dlab::emu::Site site = ::bn3dlab::emu::here()

enum KernelMetaType { KERNEL_TYPE_AIV_ONLY };

namespace bn3dlab::emu {

constexpr Build kBuild = {BN3DLAB_CHIP, BN3DLAB_AUTO_SYNC};

template <class...>
constexpr bool kNever = false;

// For a static_assert in a template, which then fails only if the template is used.
template <class...>
constexpr bool kIs950 = __NPU_ARCH__ == 3510;

struct Grid {
    int64_t blocks;
    // Launches finish before they return, so the stream orders nothing. No API reaches the dynamic UB.
    template <class Count, class... Rest>
    explicit Grid(Count count, const Rest&...) : blocks(static_cast<int64_t>(count)) {
        static_assert(sizeof...(Rest) <= 2, "a launch takes <<<blocks, dynamic UB, stream>>>");
    }
};

template <class Kernel>
auto launcher(Kernel kernel, const char* name, Grid grid, BN3DLAB_SITE) {
    return [=](auto... arguments) {
        auto block = [&] { kernel(arguments...); };
        launch(kBuild, {name, site}, grid.blocks, [](void* body) { (*static_cast<decltype(block)*>(body))(); }, &block);
    };
}

struct VectorScope {
    explicit VectorScope(const char* name, BN3DLAB_SITE) { enter_vector_function({name, site}); }
    VectorScope(const VectorScope&) = delete;
    ~VectorScope() { leave_vector_function(); }
};

template <class T>
auto printable(T value) {
    if constexpr (std::is_same_v<T, half> || std::is_same_v<T, bfloat16_t>) {
        return static_cast<float>(value);
    } else {
        return value;
    }
}

}  // namespace bn3dlab::emu

template <auto function, class... Arguments>
inline void asc_vf_call(Arguments&&... arguments) {
    function(arguments...);
}

namespace AscendC {

namespace emu = ::bn3dlab::emu;

constexpr uint32_t VECTOR_REG_WIDTH = emu::kVector;
constexpr uint16_t ONE_BLK_SIZE = emu::kBlock;
constexpr uint16_t ONE_REPEAT_BYTE_SIZE = emu::kVector;

enum class RoundMode : uint8_t {
    CAST_NONE,
    CAST_RINT,
    CAST_FLOOR,
    CAST_CEIL,
    CAST_ROUND,
    CAST_TRUNC,
    CAST_ODD,
    UNKNOWN = 255
};
enum class CMPMODE : uint8_t { LT, GT, EQ, LE, GE, NE };
enum class ReduceType { SUM, MAX, MIN };

inline int64_t GetBlockIdx() { return emu::block_index(); }
inline int64_t GetBlockNum() { return emu::block_count(); }
constexpr uint32_t GetVecLen() { return emu::kVector; }
constexpr int16_t GetDataBlockSizeInBytes() { return emu::kBlock; }
inline void InitSocState() { emu::set_atomic(emu::Op::Move, emu::Type::None); }

template <int8_t first, int8_t last>
inline int64_t GetCtrlSpr() {
    static_assert(first == last && (first == 48 || first == 60), "only control bits 48 and 60 are emulated");
    static_assert(first == 48 || emu::kIs950<>, "only Ascend 950 has control bit 60");
    return emu::control_register() >> first & 1;
}

template <int8_t first, int8_t last>
inline void SetCtrlSpr(int64_t value) {
    emu::control_register() ^= (GetCtrlSpr<first, last>() ^ (value & 1)) << first;
}

template <int8_t first, int8_t last>
inline void ResetCtrlSpr() {
    SetCtrlSpr<first, last>(first == 60);
}

template <bool vectorOnly = true, class... Arguments>
inline void SyncAll(const Arguments&...) {
    static_assert(emu::kNever<Arguments...>, "SyncAll is not emulated, because cores run in turn: use a second launch");
}

using ::printf;
template <class First, class... Rest>
inline int printf(const char* format, First first, Rest... rest) {
    return ::fprintf(stdout, format, emu::printable(first), emu::printable(rest)...);
}

template <class... Values>
inline void PRINTF(const char* format, Values... values) {
    AscendC::printf(format, values..., 0);
}

template <class A, class B>
using IsSameType = std::is_same<A, B>;

namespace Std {
using std::conditional;
using std::conditional_t;
using std::enable_if;
using std::enable_if_t;
using std::is_same;
using std::is_same_v;
}  // namespace Std

template <class A, class B>
constexpr auto CeilDivision(A a, B b) {
    return b == 0 ? 0 : (a + b - 1) / b;
}

constexpr uint32_t DivCeil(uint32_t a, uint32_t b) { return (a + b - 1) / b; }

template <class A, class B>
constexpr auto AlignUp(A a, B b) {
    return CeilDivision(a, b) * b;
}

}  // namespace AscendC
