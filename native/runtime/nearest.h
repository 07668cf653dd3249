// How alike two cases are. Sweeps start from the nearest tuned cases, and an export finds a tuned shape with it.
#pragma once
#include "runtime/abi.h"

namespace bn3dlab::nearest {

inline double elements_from(const Case& c, int64_t first_axis) {
    double count = 1;
    for (int64_t axis = first_axis; axis < c.rank; ++axis) count *= static_cast<double>(c.shape[axis]);
    return count;
}

inline double ratio(double a, double b) { return a > b ? a / b : b / a; }

// 0 for the same shape, and 1 for cases that a kernel walks alike. Size counts twice: it sets the tile and the cores.
inline double distance(const Case& a, const Case& b) {
    bool same = a.rank == b.rank;
    for (int64_t axis = 0; same && axis < a.rank; ++axis) same = a.shape[axis] == b.shape[axis];
    if (same) return 0;
    const double size = ratio(elements_from(a, 0), elements_from(b, 0));
    const double channels =
        ratio(static_cast<double>(a.shape[a.channel_axis]), static_cast<double>(b.shape[b.channel_axis]));
    return size * size * channels * ratio(elements_from(a, a.channel_axis + 1), elements_from(b, b.channel_axis + 1));
}

}  // namespace bn3dlab::nearest
