// Builds the dependency graph of a vector function.
#pragma once
#include <algorithm>
#include <numeric>

#include "bits.h"
#include "record.h"

namespace bn3dlab::emu {

// A value is known by the numbers, from 1, of up to four nodes that made it.
inline uint64_t join_makers(uint64_t a, uint64_t b) {
    if (!b || a == b) return a;
    return b >> 48 ? b : a << ((79 - __builtin_clzll(b)) & ~15) | b;
}

inline uint16_t bank_of(int64_t block) { return uint16_t(block & 15); }

// The cycles that UB takes over eight blocks at this stride. A read needs a bank, and a write one of the 8 groups.
inline uint32_t conflict_cycles(int64_t stride, bool write) {
    const int64_t places = write ? 8 : 16;
    return stride ? uint32_t(8 / std::min<int64_t>(8, places / std::gcd(stride, places))) : 1;
}

// Adds one instruction, and returns the makers of its result.
INLINED uint64_t add_node(Graph& nodes, Unit unit, uint64_t makers, uint32_t weight = 1, int64_t block = 0) {
    const uint64_t number = nodes.size() + 1;
    Node& node = nodes.add();
    node.makers = makers, node.unit = unit, node.bank = bank_of(block), node.weight = weight;
    return number;
}

// What the vendor's header puts around the newest node: plain instructions, of which about three are independent.
inline uint64_t add_refinement(Graph& nodes, int steps) {
    const uint64_t first = nodes.size();
    uint64_t chains[3] = {first, first, first};
    for (int step = 2; step < steps; ++step) chains[step % 3] = add_node(nodes, kSimple, chains[step % 3]);
    return add_node(nodes, kSimple, join_makers(join_makers(chains[0], chains[1]), chains[2]));
}

}  // namespace bn3dlab::emu
