// Instructions on RegTraitNumTwo: 64 elements of 64 bits in a pair of registers. The chip has no such instructions.
// Each of these rebuilds the pair as two registers of 32 elements, and issues the plain instruction on both.
#pragma once
#include "register_compute.h"
#include "register_lanes.h"
#include "register_moves.h"

namespace AscendC::Reg {

namespace detail {

template <class T>
using Pair = RegTensor<T, RegTraitNumTwo>;

template <class Wide>
auto& words(Wide& pair, int which) {
    static_assert(sizeof(typename Wide::ActualT) == 8, "instructions on RegTraitNumTwo are emulated for 64-bit types");
    return pair.reg[which];
}

template <class T>
struct Halves {
    explicit Halves(emu::Site site) : part{site, site} {}
    // A single register has 32-bit elements, and each takes the low word of a lane.
    template <const RegTrait& trait>
    Halves(const RegTensor<T, trait>& given, emu::Site site) : Halves(site) {
        if constexpr (trait.REG_NUM == 2) {
            emu::interleave(part[0], part[1], detail::words(given, 0), detail::words(given, 1), 4, false,
                            {"RegTraitNumTwo", site});
        } else {
            emu::interleave(part[0], part[1], given, given, 4, false, {"RegTraitNumTwo", site});
        }
    }
    template <const RegTrait& trait>
    void into(RegTensor<T, trait>& dst, emu::Site site) const {
        if constexpr (trait.REG_NUM == 2) {
            emu::interleave(detail::words(dst, 0), detail::words(dst, 1), part[0], part[1], 4, true,
                            {"RegTraitNumTwo", site});
        } else {
            RegTensor<T> unused;
            emu::interleave(dst, unused, part[0], part[1], 4, true, {"RegTraitNumTwo", site});
        }
    }
    RegTensor<T> part[2];
};

struct MaskHalves {
    MaskHalves(const MaskReg& mask, emu::Site site) { Interleave<uint32_t>(part[0], part[1], mask, mask, site); }
    MaskReg part[2];
};

template <class T, const RegTrait& trait>
Halves<T> halves(const RegTensor<T, trait>& given, emu::Site site) {
    return {given, site};
}

// step(result, mask, sources...) on each half.
template <class T, const RegTrait& trait, class Step, class... Sources>
void by_halves(RegTensor<T, trait>& dst, bool reads_dst, const MaskReg& mask, emu::Site site, Step step,
               const Sources&... sources) {
    Halves<T> result = reads_dst ? halves(dst, site) : Halves<T>(site);
    MaskHalves masks(mask, site);
    const auto both = [&](const auto&... parts) {
        for (int i = 0; i < 2; ++i) step(result.part[i], masks.part[i], parts.part[i]...);
    };
    both(halves(sources, site)...);
    result.into(dst, site);
}

template <class Step, class... Sources>
void mask_by_halves(MaskReg& dst, const MaskReg& mask, emu::Site site, Step step, const Sources&... sources) {
    MaskHalves masks(mask, site);
    MaskReg results[2], unused;
    const auto both = [&](const auto&... parts) {
        for (int i = 0; i < 2; ++i) step(results[i], masks.part[i], parts.part[i]...);
    };
    both(halves(sources, site)...);
    DeInterleave<uint32_t>(dst, unused, results[0], results[1], site);
}

template <auto mode>
constexpr bool merges() {
    if constexpr (std::is_pointer_v<decltype(mode)>) {
        return false;
    } else {
        return mode == MaskMergeMode::MERGING;
    }
}

}  // namespace detail

#define BN3DLAB_STEP(...) [&](auto& d, MaskReg& m, const auto&... x) { __VA_ARGS__; }
#define BN3DLAB_BINARY(Name, reads_dst)                                                                             \
    template <class T = DefaultType, auto mode = MaskMergeMode::ZEROING, class U>                                   \
    inline void Name(detail::Pair<U>& dst, const detail::Pair<U>& a, const detail::Pair<U>& b, const MaskReg& mask, \
                     BN3DLAB_SITE) {                                                                                \
        detail::by_halves(dst, reads_dst || detail::merges<mode>(), mask, site,                                     \
                          BN3DLAB_STEP(Name<T, mode>(d, x..., m, site)), a, b);                                     \
    }                                                                                                               \
    static_assert(true)
#define BN3DLAB_SCALAR(Name)                                                                                       \
    template <class T = DefaultType, class S, MaskMergeMode mode = MaskMergeMode::ZEROING, class U>                \
    inline void Name(detail::Pair<U>& dst, const detail::Pair<U>& a, S value, const MaskReg& mask, BN3DLAB_SITE) { \
        detail::by_halves(dst, false, mask, site, BN3DLAB_STEP(Name<T, S, mode>(d, x..., value, m, site)), a);     \
    }                                                                                                              \
    static_assert(true)
#define BN3DLAB_UNARY(Name, usual)                                                                                    \
    template <class T = DefaultType, MaskMergeMode mode = MaskMergeMode::usual, class U>                              \
    inline void Name(detail::Pair<U>& dst, const detail::Pair<U>& a, const MaskReg& mask, BN3DLAB_SITE) {             \
        detail::by_halves(dst, detail::merges<mode>(), mask, site, BN3DLAB_STEP(Name<T, mode>(d, x..., m, site)), a); \
    }                                                                                                                 \
    static_assert(true)
#define BN3DLAB_COMPARES(Name)                                                                                \
    template <class T = DefaultType, CMPMODE mode = CMPMODE::EQ, class = void, class S, class U>              \
    inline void Name(MaskReg& dst, const detail::Pair<U>& a, S value, const MaskReg& mask, BN3DLAB_SITE) {    \
        detail::mask_by_halves(dst, mask, site, BN3DLAB_STEP(Compares<T, mode>(d, x..., value, m, site)), a); \
    }                                                                                                         \
    static_assert(true)
BN3DLAB_BINARY(Add, false);
BN3DLAB_BINARY(Sub, false);
BN3DLAB_BINARY(Mul, false);
BN3DLAB_BINARY(Div, false);
BN3DLAB_BINARY(Max, false);
BN3DLAB_BINARY(Min, false);
BN3DLAB_BINARY(And, false);
BN3DLAB_BINARY(Or, false);
BN3DLAB_BINARY(Xor, false);
BN3DLAB_BINARY(MulAddDst, true);
BN3DLAB_SCALAR(Adds);
BN3DLAB_SCALAR(Muls);
BN3DLAB_SCALAR(Maxs);
BN3DLAB_SCALAR(Mins);
BN3DLAB_SCALAR(ShiftLefts);
BN3DLAB_SCALAR(ShiftRights);
BN3DLAB_UNARY(Abs, ZEROING);
BN3DLAB_UNARY(Neg, ZEROING);
BN3DLAB_UNARY(Not, ZEROING);
BN3DLAB_UNARY(Move, MERGING);
BN3DLAB_UNARY(Copy, MERGING);
BN3DLAB_COMPARES(Compares);
BN3DLAB_COMPARES(CompareScalar);

template <class T = DefaultType, CMPMODE mode = CMPMODE::EQ, class U>
inline void Compare(MaskReg& dst, const detail::Pair<U>& a, const detail::Pair<U>& b, const MaskReg& mask,
                    BN3DLAB_SITE) {
    detail::mask_by_halves(dst, mask, site, BN3DLAB_STEP(Compare<T, mode>(d, x..., m, site)), a, b);
}

template <class T = DefaultType, class U>
inline void Select(detail::Pair<U>& dst, const detail::Pair<U>& a, const detail::Pair<U>& b, const MaskReg& mask,
                   BN3DLAB_SITE) {
    for (int i = 0; i < 2; ++i) Select(detail::words(dst, i), detail::words(a, i), detail::words(b, i), mask, site);
}

#define BN3DLAB_WEAVE(Name)                                                                                           \
    template <class T = DefaultType, class U>                                                                         \
    inline void Name(detail::Pair<U>& low, detail::Pair<U>& high, const detail::Pair<U>& a, const detail::Pair<U>& b, \
                     BN3DLAB_SITE) {                                                                                  \
        for (int i = 0; i < 2; ++i)                                                                                   \
            Name(detail::words(low, i), detail::words(high, i), detail::words(a, i), detail::words(b, i), site);      \
    }                                                                                                                 \
    static_assert(true)
BN3DLAB_WEAVE(Interleave);
BN3DLAB_WEAVE(DeInterleave);

template <class T = DefaultType, class S, class U>
inline void Duplicate(detail::Pair<U>& dst, S value, BN3DLAB_SITE) {
    for (int i = 0; i < 2; ++i) Duplicate(detail::words(dst, i), uint32_t(emu::bits_of(U(value)) >> 32 * i), site);
}

template <class T = DefaultType, MaskMergeMode mode = MaskMergeMode::ZEROING, class S, class U>
inline void Duplicate(detail::Pair<U>& dst, S value, const MaskReg& mask, BN3DLAB_SITE) {
    for (int i = 0; i < 2; ++i)
        Duplicate<uint32_t, mode>(detail::words(dst, i), uint32_t(emu::bits_of(U(value)) >> 32 * i), mask, site);
}

template <class T = DefaultType, IndexOrder order = IndexOrder::INCREASE_ORDER, class S, class U>
inline void Arange(detail::Pair<U>& dst, S start, BN3DLAB_SITE) {
    detail::Halves<U> result(site);
    for (int i = 0; i < 2; ++i)
        Arange<T, order>(result.part[i], U(start) + 32 * (i ^ (order == IndexOrder::DECREASE_ORDER)), site);
    result.into(dst, site);
}

namespace detail {
// Between a pair and a 32-bit register the elements keep their lanes, whatever the RegLayout.
template <const CastTrait& trait>
inline constexpr CastTrait kDense{RegLayout::ZERO, trait.satMode, trait.mrgMode, trait.roundMode};
}  // namespace detail

template <class T, class F, const CastTrait& trait, class U, const RegTrait& to, class V, const RegTrait& from,
          std::enable_if_t<to.REG_NUM != from.REG_NUM, int> = 0>
inline void Cast(RegTensor<U, to>& dst, const RegTensor<V, from>& src, const MaskReg& mask, BN3DLAB_SITE) {
    detail::by_halves(dst, detail::merges<trait.mrgMode>(), mask, site,
                      BN3DLAB_STEP(Cast<T, F, detail::kDense<trait>>(d, x..., m, site)), src);
}

template <ReduceType type = ReduceType::SUM, class T = DefaultType, class U>
inline void Reduce(detail::Pair<U>& dst, const detail::Pair<U>& src, const MaskReg& mask, BN3DLAB_SITE) {
    static_assert(type == ReduceType::SUM, "of the reductions of RegTraitNumTwo, SUM is emulated");
    detail::Halves<U> sums(src, site);
    const detail::MaskHalves masks(mask, site);
    for (int i = 0; i < 2; ++i) Reduce<type, T>(sums.part[i], sums.part[i], masks.part[i], site);
    Add(sums.part[0], sums.part[0], sums.part[1], CreateMask<U>(site), site);
    Duplicate(sums.part[1], 0, site);
    sums.into(dst, site);
}

template <class T = DefaultType, class U>
inline void ReduceSum(detail::Pair<U>& dst, const detail::Pair<U>& src, const MaskReg& mask, BN3DLAB_SITE) {
    Reduce<ReduceType::SUM, T>(dst, src, mask, site);
}

#define BN3DLAB_MOVES(Load, Store, LoadLoose, StoreLoose, Collect, Spread)                                             \
    template <class T = DefaultType, LoadDist dist = LoadDist::DIST_NORM, class U>                                     \
    inline void Load(detail::Pair<U>& dst, T* address, BN3DLAB_SITE) {                                                 \
        static_assert(dist == LoadDist::DIST_NORM, "RegTraitNumTwo is loaded with DIST_NORM");                         \
        emu::load_pair(detail::words(dst, 0), detail::words(dst, 1), address, 4, {"LoadAlign", site});                 \
    }                                                                                                                  \
    template <class T = DefaultType, StoreDist dist = StoreDist::DIST_NORM, class U>                                   \
    inline void Store(T* address, const detail::Pair<U>& src, const MaskReg& mask, BN3DLAB_SITE) {                     \
        static_assert(dist == StoreDist::DIST_NORM, "RegTraitNumTwo is stored with DIST_NORM");                        \
        const detail::Halves<U> values(src, site);                                                                     \
        const detail::MaskHalves masks(mask, site);                                                                    \
        for (int i = 0; i < 2; ++i) StoreAlign(address + 32 * i, values.part[i], masks.part[i], site);                 \
    }                                                                                                                  \
    template <class T = DefaultType, class U>                                                                          \
    inline void Load(detail::Pair<U>& dst, T* address, AddrReg offset, BN3DLAB_SITE) {                                 \
        Load(dst, address + offset.elements, site);                                                                    \
    }                                                                                                                  \
    template <class T = DefaultType, class U>                                                                          \
    inline void Store(T* address, const detail::Pair<U>& src, AddrReg offset, const MaskReg& mask, BN3DLAB_SITE) {     \
        Store(address + offset.elements, src, mask, site);                                                             \
    }                                                                                                                  \
    template <class T, PostLiteral mode, class U>                                                                      \
    inline void Load(detail::Pair<U>& dst, T*& address, int32_t stride, BN3DLAB_SITE) {                                \
        Load(dst, detail::step<mode>(address, stride), site);                                                          \
    }                                                                                                                  \
    template <class T, PostLiteral mode, class U>                                                                      \
    inline void Store(T*& address, const detail::Pair<U>& src, int32_t stride, const MaskReg& mask, BN3DLAB_SITE) {    \
        Store(detail::step<mode>(address, stride), src, mask, site);                                                   \
    }                                                                                                                  \
    template <class T = DefaultType, PostLiteral mode = PostLiteral::POST_MODE_UPDATE, class U>                        \
    inline void LoadLoose(detail::Pair<U>& dst, UnalignRegForLoad& held, T*& address, uint32_t stride, BN3DLAB_SITE) { \
        detail::Halves<U> result(site);                                                                                \
        for (int i = 0; i < 2; ++i) LoadUnAlign(result.part[i], held, address + 32 * i, site);                         \
        LoadUnAlignPre(held, address += stride);                                                                       \
        result.into(dst, site);                                                                                        \
    }                                                                                                                  \
    template <class T = DefaultType, PostLiteral mode = PostLiteral::POST_MODE_UPDATE, class U>                        \
    inline void StoreLoose(T*& address, const detail::Pair<U>& src, UnalignRegForStore& held, uint32_t count,          \
                           BN3DLAB_SITE) {                                                                             \
        const detail::Halves<U> values(src, site);                                                                     \
        StoreUnAlign<T, mode>(address, values.part[0], held, count < 32 ? count : 32, site);                           \
        if (count > 32) StoreUnAlign<T, mode>(address, values.part[1], held, count - 32, site);                        \
    }                                                                                                                  \
    template <class T0 = DefaultType, class T1, class T2 = DefaultType, class U, class I, const RegTrait& trait>       \
    inline void Collect(detail::Pair<U>& dst, T1* base, const RegTensor<I, trait>& index, const MaskReg& mask,         \
                        BN3DLAB_SITE) {                                                                                \
        const detail::Halves<uint64_t> places = detail::pair_index(index, site);                                       \
        const detail::MaskHalves masks(mask, site);                                                                    \
        detail::Halves<U> result(site);                                                                                \
        for (int i = 0; i < 2; ++i) Gather(result.part[i], base, places.part[i], masks.part[i], site);                 \
        result.into(dst, site);                                                                                        \
    }                                                                                                                  \
    template <class T = DefaultType, class T2 = DefaultType, class U, class I, const RegTrait& trait>                  \
    inline void Spread(T* base, const detail::Pair<U>& src, const RegTensor<I, trait>& index, const MaskReg& mask,     \
                       BN3DLAB_SITE) {                                                                                 \
        const detail::Halves<uint64_t> places = detail::pair_index(index, site);                                       \
        const detail::Halves<U> values(src, site);                                                                     \
        const detail::MaskHalves masks(mask, site);                                                                    \
        for (int i = 0; i < 2; ++i) Scatter(base, values.part[i], places.part[i], masks.part[i], site);                \
    }                                                                                                                  \
    static_assert(true)

namespace detail {
// A template, so that GCC 8, which cannot deduce a Pair's trait, refuses only the kernels that use one.
template <class I>
std::enable_if_t<std::is_same_v<I, uint64_t>, Halves<I>> pair_index(const Pair<I>& index, emu::Site site) {
    return {index, site};
}
inline Halves<uint64_t> pair_index(const RegTensor<uint32_t>& index, emu::Site site) {
    Halves<uint64_t> wide(site);
    for (int i = 0; i < 2; ++i)
        emu::unpack_lanes(wide.part[i], index, emu::Type::U32, emu::Type::U64, i, {"RegTraitNumTwo", site});
    return wide;
}
}  // namespace detail

BN3DLAB_MOVES(LoadAlign, StoreAlign, LoadUnAlign, StoreUnAlign, Gather, Scatter);
BN3DLAB_MOVES(DataCopy, DataCopy, DataCopyUnAlign, DataCopyUnAlign, DataCopyGather, DataCopyScatter);

template <class T = DefaultType, class F = DefaultType, HighLowPart part = HighLowPart::LOWEST, class U>
inline void Pack(RegTensor<uint32_t>& dst, const detail::Pair<U>& src) {
    static_cast<emu::Register&>(dst) = detail::words(src, 0);  // the low words, whatever the part
}

#undef BN3DLAB_STEP
#undef BN3DLAB_BINARY
#undef BN3DLAB_SCALAR
#undef BN3DLAB_UNARY
#undef BN3DLAB_COMPARES
#undef BN3DLAB_WEAVE
#undef BN3DLAB_MOVES

}  // namespace AscendC::Reg
