// The registers of AscendC::Reg and the modes of their instructions. A mode that is missing is not emulated.
#pragma once
#include "precision.h"

namespace AscendC {

enum class SpecialPurposeReg { AR };

// Unlike asc_vf_call, it also takes a function that is not __simd_vf__.
template <auto function, class... Arguments>
inline void VF_CALL(Arguments&&... arguments) {
    __VEC_SCOPE__ { function(arguments...); }
}

namespace Reg {

enum class RegLayout { UNKNOWN = -1, ZERO, ONE, TWO, THREE };
enum class SatMode { UNKNOWN = -1, NO_SAT, SAT };
enum class MaskMergeMode { UNKNOWN, MERGING, ZEROING };
enum class IndexOrder { INCREASE_ORDER, DECREASE_ORDER };
enum class HighLowPart { LOWEST, HIGHEST };
enum class PostLiteral { POST_MODE_NORMAL, POST_MODE_UPDATE };
enum class DataCopyMode { DATA_BLOCK_COPY };
enum class MemType { VEC_STORE, VEC_LOAD, SCALAR_STORE, SCALAR_LOAD, VEC_ALL, SCALAR_ALL };
enum class MaskDist { DIST_NORM = 32, DIST_US = 16, DIST_DS = 64, DIST_PACK = 16 };  // the bytes in UB
enum class GatherMaskMode { NO_STORE_REG, STORE_REG };
enum class PairReduce { SUM };
using ReduceType = AscendC::ReduceType;

// A positive value is a number of leading lanes.
enum class MaskPattern {
    ALLF,
    VL1,
    VL2,
    VL3,
    VL4,
    VL8 = 8,
    VL16 = 16,
    VL32 = 32,
    VL64 = 64,
    VL128 = 128,
    ALL = 256,
    H = -1,
    Q = -2,
    M3 = -3,
    M4 = -4,
};

// The high digit is the emu::Spread or emu::Gathering (F for two registers, E for the first of those), and the low one
// the element's bytes.
enum class LoadDist {
    DIST_NORM = 0x00,
    DIST_BRC_B8 = 0x21,
    DIST_BRC_B16 = 0x22,
    DIST_BRC_B32 = 0x24,
    DIST_BLK = 0x30,
    DIST_E2B_B16 = 0x42,
    DIST_E2B_B32 = 0x44,
    DIST_UNPACK_B8 = 0x51,
    DIST_UNPACK_B16 = 0x52,
    DIST_UNPACK_B32 = 0x54,
    DIST_UNPACK4_B8 = 0x61,
    DIST_US_B8 = 0x71,
    DIST_US_B16 = 0x72,
    DIST_DS_B8 = 0xE1,
    DIST_DS_B16 = 0xE2,
    DIST_DINTLV_B8 = 0xF1,
    DIST_DINTLV_B16 = 0xF2,
    DIST_DINTLV_B32 = 0xF4,
};
enum class StoreDist {
    DIST_NORM = 0x00,
    DIST_NORM_B8 = 0x01,
    DIST_NORM_B16 = 0x02,
    DIST_NORM_B32 = 0x04,
    DIST_FIRST_ELEMENT_B8 = 0x11,
    DIST_FIRST_ELEMENT_B16 = 0x12,
    DIST_FIRST_ELEMENT_B32 = 0x14,
    DIST_PACK_B16 = 0x22,
    DIST_PACK_B32 = 0x24,
    DIST_PACK_B64 = 0x28,
    DIST_PACK4_B32 = 0x34,
    DIST_INTLV_B8 = 0xF1,
    DIST_INTLV_B16 = 0xF2,
    DIST_INTLV_B32 = 0xF4,
};

struct CastTrait {
    RegLayout layoutMode = RegLayout::UNKNOWN;
    SatMode satMode = SatMode::UNKNOWN;
    MaskMergeMode mrgMode = MaskMergeMode::UNKNOWN;
    RoundMode roundMode = RoundMode::UNKNOWN;
};

struct DivSpecificMode {
    MaskMergeMode mrgMode = MaskMergeMode::ZEROING;
    bool precisionMode = false;
    DivAlgo algo = DivAlgo::INTRINSIC;
};

struct SqrtSpecificMode {
    MaskMergeMode mrgMode = MaskMergeMode::ZEROING;
    bool precisionMode = false;
    SqrtAlgo algo = SqrtAlgo::INTRINSIC;
};

template <class Algo>
struct SpecificMode {
    MaskMergeMode mrgMode = MaskMergeMode::ZEROING;
    Algo algo = Algo::INTRINSIC;
    static constexpr bool precisionMode = false;
};
using ExpSpecificMode = SpecificMode<ExpAlgo>;
using LnSpecificMode = SpecificMode<LnAlgo>;
using LogSpecificMode = SpecificMode<LogAlgo>;

struct RegTrait {
    int REG_NUM = 1;
};
inline constexpr RegTrait RegTraitNumOne{}, RegTraitNumTwo{2};
struct DefaultType {};

// All have one layout, because kernels reinterpret a register by casting a reference to it.
template <class T, const RegTrait& regTrait = RegTraitNumOne>
struct RegTensor : emu::Register {
    static_assert(regTrait.REG_NUM == 1, "a RegTrait is RegTraitNumOne or RegTraitNumTwo");
    using ActualT = T;
    RegTensor(BN3DLAB_SITE) { declared.line = site.line; }
};

// 64 elements of 64 bits: their low words, and their high words. Of a narrower type it is just two registers.
template <class T>
struct RegTensor<T, RegTraitNumTwo> {
    using ActualT = T;
    RegTensor(BN3DLAB_SITE) : reg{site, site} {}
    RegTensor<std::conditional_t<sizeof(T) == 8, uint32_t, T>> reg[2];
};

struct MaskReg : emu::Mask {
    MaskReg() {}
    MaskReg(const emu::Mask& mask) : emu::Mask(mask) {}
};

struct UnalignRegForStore : emu::Remainder {};
using UnalignReg = UnalignRegForStore;
using UnalignRegForLoad = UnalignRegForStore;

struct AddrReg {
    uint32_t elements = 0;
};

namespace detail {

// The register's element type. A type given by the caller must agree with it.
template <class T, class R>
constexpr emu::Type element() {
    static_assert(std::is_same_v<T, DefaultType> || std::is_same_v<T, typename R::ActualT>,
                  "the template argument is not the register's element type");
    return emu::type_of<typename R::ActualT>();
}

template <class T>
constexpr int size() {
    static_assert(sizeof(T) == 1 || sizeof(T) == 2 || sizeof(T) == 4 || sizeof(T) == 8, "no lane is as wide as this");
    return sizeof(T);
}

}  // namespace detail
}  // namespace Reg

namespace MicroAPI = Reg;

}  // namespace AscendC
