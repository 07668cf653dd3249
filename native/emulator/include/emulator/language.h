// What the vendor's compiler builds in: qualifiers, launches and vector functions. Every source gets this first.
// `<<<>>>`, `__simd_vf__`, `__simd_callee__` and `__ubuf__` are not macros: the build rewrites them into launcher(),
// VectorScope, marks on loops and ub_array().
#pragma once
#include <stdio.h>

#include "abi.h"
#include "numbers.h"

#define __global__ __aicore__
#define __vector__
#ifndef __aicore__  // the build defines it to tell device functions from those of the host
#define __aicore__
#endif
#define __mix__(cube, vector)
#define __schedmode__(mode)
#define __host__
#define __host_aicore__
#define __gm__
#define __local_mem__
#define __no_simd_vf_fusion__
#define __in_pipe__(...)
#define __out_pipe__(...)
#define __inout_pipe__(...)
#define __sync_alias__
#define __sync_noalias__
#define __check_sync_alias__
#define __forceinline__ inline
#define __VEC_SCOPE__ if (::bn3dlab::emu::VectorScope bn3dlab_scope{"__VEC_SCOPE__"}; bn3dlab_scope.runs)
#define __bf16 bfloat16_t
#define GM_ADDR uint8_t*
#define ASCEND_IS_AIV constexpr(true)
#define ASCEND_IS_AIC constexpr(false)
#define ASCEND_IS_NOT_AIC constexpr(true)
#define KERNEL_TASK_TYPE_DEFAULT(type) \
    static_assert(::bn3dlab::emu::is_vector_only(type), "cube cores are not emulated");
#define KERNEL_TASK_TYPE(key, type) KERNEL_TASK_TYPE_DEFAULT(type)

// The runtime starts every kernel in its Inf/NaN mode, unless the host has asked for saturation.
#ifndef BN3DLAB_INF_NAN
#define BN3DLAB_INF_NAN 1
#endif
#define ASC_DEVKIT_MAJOR 9
#ifndef __CCE_AICORE__
#define __CCE_AICORE__ (__NPU_ARCH__ == 3510 ? 310 : 220)
#endif
#if __NPU_ARCH__ == 3510
#define __DAV_C310__ 1
#else
#define __DAV_C220_VEC__ 1
#endif

// Ends the parameters of every API call.
#define BN3DLAB_SITE ::bn3dlab::emu::Site site = ::bn3dlab::emu::here()

enum KernelMetaType : uint8_t {
    KERNEL_TYPE_AIV_ONLY,
    KERNEL_TYPE_AIC_ONLY,
    KERNEL_TYPE_MIX_AIV_1_0,
    KERNEL_TYPE_MIX_AIC_1_0,
    KERNEL_TYPE_MIX_AIC_1_1,
    KERNEL_TYPE_MIX_AIC_1_2,
    KERNEL_TYPE_AICORE,
    KERNEL_TYPE_VECTORCORE,
    KERNEL_TYPE_MIX_AICORE,
    KERNEL_TYPE_MIX_VECTOR_CORE
};

namespace bn3dlab::emu {

constexpr Build kBuild = {BN3DLAB_CHIP, BN3DLAB_AUTO_SYNC, BN3DLAB_INF_NAN};

template <class...>
constexpr bool kNever = false;

// For a static_assert in a template, which then fails only if the template is used.
template <class...>
constexpr bool kIs950 = __NPU_ARCH__ == 3510;

constexpr bool is_vector_only(KernelMetaType type) {
    return type == KERNEL_TYPE_AIV_ONLY || type == KERNEL_TYPE_MIX_AIV_1_0 || type == KERNEL_TYPE_VECTORCORE ||
           type == KERNEL_TYPE_MIX_VECTOR_CORE;
}

template <class Kernel>
auto launcher(Kernel kernel, const char* name, Grid grid, BN3DLAB_SITE) {
    return [=](auto... arguments) {
        auto block = [&] { kernel(arguments...); };
        launch(kBuild, {name, site}, grid, [](void* body) { (*static_cast<decltype(block)*>(body))(); }, &block);
    };
}

template <int64_t (*read)()>
struct Variable {
    operator int64_t() const { return read(); }
};

struct VectorScope {
    explicit VectorScope(const char* name, BN3DLAB_SITE) : runs(enter_vector_function({name, site})) {}
    VectorScope(const VectorScope&) = delete;
    ~VectorScope() {
        if (runs) leave_vector_function();
    }

    const bool runs;
};

template <class Array>
Array& ub_array(const char* name, BN3DLAB_SITE) {
    return *reinterpret_cast<Array*>(declare_array(sizeof(Array), {name, site}));
}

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

constexpr int32_t MIX = 0, AIC = 1, AIV = 2;

enum class RoundMode : uint8_t {
    CAST_NONE,
    CAST_RINT,
    CAST_FLOOR,
    CAST_CEIL,
    CAST_ROUND,
    CAST_TRUNC,
    CAST_ODD,
    CAST_HYBRID,
    CAST_EVEN,  // these two are for Simt::Cast
    CAST_ZERO,
    UNKNOWN = 255
};
enum class CMPMODE : uint8_t { LT, GT, EQ, LE, GE, NE };
enum class ReduceType { SUM, MAX, MIN };

inline int64_t GetBlockIdx() { return emu::block_index(); }
inline int64_t GetBlockNum() { return emu::block_count(); }
constexpr int64_t GetSubBlockIdx() { return 0; }
constexpr int64_t GetSubBlockNum() { return 1; }
constexpr int64_t GetTaskRation() { return 1; }

namespace detail {
constexpr emu::Op operation_of(ReduceType type) {
    return type == ReduceType::SUM ? emu::Op::Add : type == ReduceType::MAX ? emu::Op::Max : emu::Op::Min;
}
}  // namespace detail

using ::printf;
template <class First, class... Rest>
inline int printf(const char* format, First first, Rest... rest) {
    return ::fprintf(stdout, format, emu::printable(first), emu::printable(rest)...);
}

template <class... Values>
inline void PRINTF(const char* format, Values... values) {
    AscendC::printf(format, values..., 0);
}

}  // namespace AscendC

constexpr int32_t g_coreType = AscendC::AIV;

// The compiler's own names for the block's index and the number of blocks.
inline int64_t get_block_idx() { return AscendC::GetBlockIdx(); }
inline int64_t get_block_num() { return AscendC::GetBlockNum(); }
inline constexpr bn3dlab::emu::Variable<get_block_idx> block_idx{};
inline constexpr bn3dlab::emu::Variable<get_block_num> block_num{};
