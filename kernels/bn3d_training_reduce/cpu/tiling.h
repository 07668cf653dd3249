// The cpu kernel's default rule and its tiling: pure functions of the case, the machine and the knobs.
#pragma once
#include "include/sum_tiling.h"

namespace bn3dlab {

using Tiling = SumTiling;

inline void default_knobs(const Case& c, const Machine& machine, Knobs& knobs) {
    default_sums(c, machine, knobs);
    if (knobs.prefetch && c.item_bytes == 2) knobs.prefetch = 64;  // a single stream has the bus to itself
}

inline Tiling make_tiling(const Case& c, const Machine&, const Knobs& knobs, Refusal&) { return sum_tiling(c, knobs); }

}  // namespace bn3dlab
