// The modes of the instructions that take subnormals as zero, or are not correctly rounded, unless told otherwise.
#pragma once
#include "language.h"

namespace AscendC {

enum class DivAlgo {
    INTRINSIC,
    DIFF_COMPENSATION,
    PRECISION_1ULP_FTZ_TRUE,
    PRECISION_0ULP_FTZ_TRUE,
    PRECISION_0ULP_FTZ_FALSE,
    PRECISION_1ULP_FTZ_FALSE
};
enum class SqrtAlgo {
    INTRINSIC,
    FAST_INVERSE,
    PRECISION_1ULP_FTZ_TRUE,
    PRECISION_0ULP_FTZ_FALSE,
    PRECISION_1ULP_FTZ_FALSE
};
enum class RsqrtAlgo {
    INTRINSIC,
    FAST_INVERSE,
    PRECISION_1ULP_FTZ_TRUE,
    PRECISION_0ULP_FTZ_FALSE,
    PRECISION_1ULP_FTZ_FALSE
};
enum class ExpAlgo { INTRINSIC, PRECISION_1ULP_FTZ_TRUE, PRECISION_1ULP_FTZ_FALSE };
enum class LnAlgo { INTRINSIC, PRECISION_1ULP_FTZ_TRUE, PRECISION_1ULP_FTZ_FALSE };
enum class LogAlgo { INTRINSIC, PRECISION_1ULP_FTZ_TRUE, PRECISION_1ULP_FTZ_FALSE };
enum class ReciprocalAlgo { INTRINSIC, PRECISION_1ULP_FTZ_TRUE, PRECISION_1ULP_FTZ_FALSE };

namespace detail {

enum class NoAlgo { INTRINSIC, PRECISION_1ULP_FTZ_TRUE, PRECISION_1ULP_FTZ_FALSE };

template <class Algo>
struct Config {
    Algo algo = Algo::INTRINSIC;
};
template <class Algo>
inline constexpr Config<Algo> kDefaultConfig{};

// Each list of modes that has PRECISION_0ULP_FTZ_FALSE has it last but one.
template <class Algo>
constexpr emu::Operation with_algo(emu::Op op, emu::Type type, Algo algo) {
    const bool plain = algo == Algo::INTRINSIC || algo == Algo::PRECISION_1ULP_FTZ_TRUE;
    const int from_last = static_cast<int>(Algo::PRECISION_1ULP_FTZ_FALSE) - static_cast<int>(algo);
    return {op, type, false, !plain, !plain && from_last <= 1, from_last > 0};
}

}  // namespace detail

using DivConfig = detail::Config<DivAlgo>;
using SqrtConfig = detail::Config<SqrtAlgo>;
using RsqrtConfig = detail::Config<RsqrtAlgo>;
using ExpConfig = detail::Config<ExpAlgo>;
using LnConfig = detail::Config<LnAlgo>;
using ReciprocalConfig = detail::Config<ReciprocalAlgo>;

}  // namespace AscendC
