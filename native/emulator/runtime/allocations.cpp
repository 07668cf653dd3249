// The table of GM allocations.
#include "memory.h"

namespace bn3dlab::emu {

void Allocation::write(int64_t from, int64_t to) {
    auto next = written.upper_bound(from);
    auto run = next != written.begin() && std::prev(next)->second >= from ? std::prev(next)
                                                                          : written.emplace_hint(next, from, to);
    for (; next != written.end() && next->first <= to; next = written.erase(next)) to = std::max(to, next->second);
    run->second = std::max(run->second, to);
}

void Allocation::forget(int64_t from, int64_t to) {
    write(from, to);  // so that one run holds them
    const auto run = std::prev(written.upper_bound(from));
    if (run->second > to) written.emplace(to, run->second);
    run->second = from;
    if (run->first == from) written.erase(run);
}

Allocation& Allocations::add(std::string name, int64_t begin, int64_t end, bool initialised) {
    Allocation merged{std::move(name), begin, end, false, {}};
    if (initialised) merged.write(begin, end);
    for (auto old = by_end_.upper_bound(begin); old != by_end_.end() && old->second.begin < end;
         old = by_end_.erase(old)) {
        merged.name = old->second.name + "/" + merged.name;
        merged.begin = std::min(merged.begin, old->second.begin);
        merged.end = std::max(merged.end, old->second.end);
        for (const auto& [from, to] : old->second.written) merged.write(from, to);
    }
    Allocation& slot = by_end_[merged.end];
    return slot = std::move(merged);
}

Allocation* Allocations::holding(int64_t address) {
    const auto found = by_end_.upper_bound(address);
    return found != by_end_.end() && found->second.begin <= address ? &found->second : nullptr;
}

void Allocations::remove(int64_t end) { by_end_.erase(end); }

}  // namespace bn3dlab::emu
