// Loads and stores of registers. When only the time is wanted, they keep masks and addresses and skip the values.
#include "vector_function.h"

namespace bn3dlab::emu {

// Spreads the bytes that a load has taken over the register.
static void spread_out(Register& target, const Register& raw, Spread spread, int size, int ratio) {
    if (spread == Spread::Unpack || spread == Spread::Unpack4) return stretch(target, raw, size, ratio, 0);
    if (spread == Spread::Element) {
        uint64_t element;
        memcpy(&element, raw.bytes, sizeof element);
        splat(target, element, size);
        target.undefined = any(raw.undefined) ? kAll : kNone;
    } else if (spread == Spread::Block && !any(raw.undefined)) {
        splat_block(target.bytes, raw.bytes);
        target.undefined = kNone;
    } else {
        const int per_block = kBlock / size;
        shuffle(target, raw, size,
                [=](int i) { return spread == Spread::Block ? i % per_block : i / (ratio ? 2 : per_block); });
    }
}

void load(Register& target, const void* address, Spread spread, int size, const Call& call) {
    Core& c = begin_access(kLoad, name_of(target), {}, call);
    const int64_t at = offset_of(c, address);
    if (spread <= Spread::Unaligned) {
        const int64_t inside = begin_load(c, target, at, kVector, spread == Spread::Dense ? kBlock : size, 1, call);
        if (!c.values || inside < kVector || !c.ub.is_defined(at, kVector))
            return finish_load(c, target, at, kVector, inside, size);
        target.undefined = kNone;
        return copy_vector(target.bytes, c.ub.bytes + at);
    }
    const int ratio = spread == Spread::Unpack4 ? 4 : spread >= Spread::Unpack ? 2 : 0;
    const int bytes = ratio                       ? kVector >> ratio / 2
                      : spread == Spread::Element ? size
                      : spread == Spread::Block   ? kBlock
                                                  : 8 * size;
    const int64_t inside = begin_load(c, target, at, bytes, std::min(bytes, kBlock), ratio, call);
    if (!c.values || inside < 0) return;
    if (spread == Spread::Unpack && inside == bytes && c.ub.is_defined(at, kVector / 2)) {
        target.undefined = kNone;
        return stretch(target.bytes, c.ub.bytes + at, size, ratio, 0);
    }
    finish_load(c, c.function.spare, at, bytes, inside, size);
    spread_out(target, c.function.spare, spread, size, ratio);
}

// Of the 512 bytes of a and b: interleaves them, or with `undo` parts the even elements from the odd.
void load_pair(Register& even, Register& odd, const void* address, int size, const Call& call) {
    Core& c = begin_access(kLoad, name_of(even), {}, call);
    Register a, b;
    fetch(c, a, offset_of(c, address), kVector, kBlock, size, call);
    fetch(begin_instruction(kLoad, call), b, offset_of(c, address) + kVector, kVector, kBlock, size, call);
    if (c.values) weave(even, odd, a, b, size, true);
    even.origin = odd.origin = a.origin | b.origin;
}

// A block moves whole if any of its elements is enabled.
void load_blocks(Register& target, const void* address, int64_t stride, const Mask& mask, int size, const Call& call) {
    Core& c = begin_access({kLoad, int(conflict_cycles(stride, false))}, name_of(target), {}, call);
    splat(target, 0, 4);
    target.origin = {};
    for (int block = 0; block < kVector / kBlock; ++block) {
        if (!any(enabled(mask.on, size) & block_bits(block))) continue;
        Register raw;
        fetch(c, raw, offset_of(c, address) + block * stride * kBlock, kBlock, kBlock, size, call);
        target.origin = target.origin | without_loads(raw.origin);
        use(c, raw.origin.loads, kVector);
        memcpy(target.bytes + block * kBlock, raw.bytes, kBlock);
        target.undefined.words[block / 2] |= (raw.undefined.words[0] & 0xffffffffu) << block % 2 * kBlock;
    }
}

// The first block of an unaligned load comes from the register that LoadUnAlignPre, or the last such load, has filled.
void load_unaligned(Register& target, const void* address, Remainder& primed, int64_t stride, int size,
                    const Call& call) {
    const int64_t at = address_of(address);
    if (at % kBlock && at / kBlock != address_of(primed.address) / kBlock)
        misuse("loads from an address that its unaligned register does not hold: call LoadUnAlignPre first", call);
    primed.address = static_cast<char*>(const_cast<void*>(address)) + stride;
    load(target, address, Spread::Unaligned, size, call);
}

void load_mask(Mask& target, const void* address, int bytes, const Call& call) {
    Core& c = begin_access(kLoad, name_of(target), {}, call);
    const int64_t at = offset_of(c, address);
    Register raw;
    fetch(c, raw, at, bytes, std::min(bytes, kBlock), 1, call);
    target = {kNone, kNone, raw.origin};
    if (!c.values || !raw.origin.loads) return;
    MaskBytes blocks[2];
    for (int i = 0; i * kBlock < bytes; ++i) blocks[i] = c.ub.read_mask(at + i * kBlock, std::min(bytes, kBlock));
    const int64_t inside = room(c, at);
    for (int i = 0; i * kBlock < bytes; ++i)
        blocks[i].undefined = blocks[i].undefined | ~leading(8 * (inside - i * kBlock));
    // Up to 32 bytes have each bit repeated, and 64 bytes every second one dropped.
    const auto resampled = [&](Bits MaskBytes::* bits) {
        return bytes <= kBlock ? one_per_byte(blocks[0].*bits, kBlock / bytes)
                               : unspaced(blocks[0].*bits, blocks[1].*bits, 0, 1);
    };
    target.on = resampled(&MaskBytes::on);
    target.undefined = resampled(&MaskBytes::undefined);
}

template <class Lane, int size = sizeof(Lane)>
inline void gather_as(Core& c, Register& result, int64_t start, const Register& index, const Bits& known,
                      const Call& call) {
    constexpr int width = sizeof(Lane), lanes = kVector / width;
    const int64_t elements = room(c, start) / size;
    Lane indices[lanes], values[lanes] = {};
    memcpy(indices, index.bytes, kVector);
    const auto each_lane = [&](auto visit) {
        for (int word = 0; word < 4; ++word) {
            for (uint64_t bits = known.words[word] & lowest_bits(width); bits; bits &= bits - 1)
                visit((64 * word + __builtin_ctzll(bits)) / width);
        }
    };
    const int64_t reachable = elements ? (c.physical_bytes() - start) / size : 0;
    const uint8_t* base = c.ub.bytes + (elements ? start : 0);
    int64_t low = INT64_MAX, high = -1;
    each_lane([&](int lane) {
        const int64_t element = std::min<uint64_t>(indices[lane], INT64_MAX);
        low = std::min(low, element), high = std::max(high, element);
        if (element < reachable) memcpy(&values[lane], base + element * size, size);
    });
    memcpy(result.bytes, values, kVector);
    if (high >= reachable) {
        c.report.find("out-of-bounds", call, "has index %lld, and its UB buffer ends after %lld elements", whole(high),
                      whole(elements));
    }
    if (high < 0 || high >= reachable) return;
    const bool overreads = high >= elements;
    if (overreads) {
        c.overread((high + 1 - elements) * size, call);
        high = -1;
        each_lane(
            [&](int lane) { high = std::max(high, int64_t(indices[lane]) < elements ? int64_t(indices[lane]) : -1); });
    }
    const int64_t from = start + low * size, to = start + (high + 1) * size;
    VectorFunction& function = c.function;
    if (from < to) record(c, function.reads, from, to, call);
    bool doubtful = overreads || (from < function.stored_to && to > function.stored_from);
    for (int64_t at = from; at < to && !doubtful; at += kVector) doubtful = any(c.ub.undefined(at, to - at, size));
    if (!doubtful) return;
    each_lane([&](int lane) {
        const int64_t at = start + int64_t(indices[lane]) * size;
        if (at >= to) return set(result.undefined, lane * width);
        if (is_stale(c, at)) report_reload(c, at, function.store_of_block[at / kBlock], call);
        set(result.undefined, lane * width, any(c.ub.undefined(at, size, size)));
    });
    result.undefined = touched(result.undefined, width);
}

void gather(Register& target, const void* base, const Register& index, const Mask& mask, int size, int element,
            const Call& call) {
    Core& c = begin_access(kGather, name_of(target), {}, call);
    const Bits active = enabled(mask.on, size);
    const int64_t start = offset_of(c, base);
    Register result;
    result.origin = consume(c, kGather, index.origin | mask.origin, active);
    result.undefined = (touched(index.undefined, size) & active) | enabled(mask.undefined, size);
    result.origin.newest = UINT32_MAX;  // it is a load, though not one of the numbered
    c.aligned(start, kBlock, call);
    if (c.values) {
        const auto collect = element == 4   ? gather_as<uint32_t>
                             : element == 2 ? gather_as<uint16_t>
                             : element == 1 ? gather_as<uint16_t, 1>
                                            : gather_as<uint64_t>;
        collect(c, result, start, index, active & ~result.undefined, call);
    } else if (any(active) && room(c, start)) {
        record(c, c.function.reads, start, start + element, call);  // the indices are unknown
    }
    target = result;
}

void store(void* address, const Register& source, const Mask& mask, Gathering gathering, int size, const Call& call) {
    Core& c = begin_access(kStore, name_of(source), source.origin | mask.origin, call);
    const int64_t at = offset_of(c, address);
    if (gathering == Gathering::First) {
        consume(c, kStore, source.origin, leading(size));
        return deposit(c, at, source, leading(size), size, call);
    }
    const Bits unsure = enabled(mask.undefined, size), active = enabled(mask.on, size);
    consume(c, kStore, source.origin | mask.origin, active);
    if (gathering == Gathering::Dense && !any(unsure)) return deposit(c, at, source, active, kBlock, call);
    if (gathering == Gathering::Pack && all(active) && !any(unsure) && !(c.values && any(source.undefined))) {
        if (c.values) thin(c.function.spare, source, size / 2, 2, 0);
        return deposit(c, at, c.function.spare, leading(kVector / 2), kBlock, call);
    }
    // An element under an undefined mask bit may or may not be stored, so it ends up undefined.
    const int ratio = gathering == Gathering::Dense ? 1 : gathering == Gathering::Pack ? 2 : 4;
    Register value = source, packed;
    value.undefined = (value.undefined & active) | unsure;
    if (c.values) thin(packed, value, size / ratio, ratio, 0);
    Bits where = leading(end_of(active) / ratio);
    if (any(active ^ leading(end_of(active)))) {
        where = kNone;
        for (int byte = 0; byte < kVector / ratio; ++byte) set(where, byte, test(active, byte * ratio));
    }
    deposit(c, at, packed, where | (c.values ? packed.undefined & leading(room(c, at)) : kNone), kBlock, call);
}

void store_pair(void* address, const Register& even, const Register& odd, int size, const Call& call) {
    Core& c = begin_access(kStore, name_of(even), even.origin | odd.origin, call);
    Register low, high;
    consume(c, kStore, even.origin | odd.origin);
    if (c.values) weave(low, high, even, odd, size, false);
    deposit(c, offset_of(c, address), low, kAll, kBlock, call);
    deposit(begin_instruction(kStore, call), offset_of(c, address) + kVector, high, kAll, kBlock, call);
}

void store_blocks(void* address, const Register& source, int64_t stride, const Mask& mask, int size, const Call& call) {
    Core& c =
        begin_access({kStore, int(conflict_cycles(stride, true))}, name_of(source), source.origin | mask.origin, call);
    const Bits active = enabled(mask.on, size);
    consume(c, kStore, source.origin | mask.origin, active);
    for (int block = 0; block < kVector / kBlock; ++block) {
        const Bits where = {{in_block(active, block)}};
        deposit(c, offset_of(c, address) + block * stride * kBlock, shifted_down(source, block * kBlock), where, kBlock,
                call);
    }
}

void store_mask(void* address, const Mask& mask, int bytes, const Call& call) {
    Core& c = begin_access(kStore, name_of(mask), mask.origin, call);
    consume(c, kStore, mask.origin);
    const int64_t at = offset_of(c, address);
    const uint32_t stores = c.function.last_store;
    deposit(c, at, Register{}, leading(bytes), bytes, call);
    const int step = kBlock / bytes;
    if (c.values && c.function.last_store != stores)
        c.ub.write_mask(at, bytes, {one_per_lane(mask.on, step), one_per_lane(mask.undefined, step)});
}

void scatter(void* base, const Register& source, const Register& index, const Mask& mask, int size, int element,
             const Call& call) {
    const Origin origin = source.origin | index.origin | mask.origin;
    Core& c = begin_access(kScatter, name_of(source), origin, call);
    const Bits active = enabled(mask.on, size);
    const int64_t start = offset_of(c, base), elements = room(c, start) / element;
    consume(c, kGather, origin, active);
    c.aligned(start, kBlock, call);
    if (!c.values) return;
    if (any((index.undefined & active) | enabled(mask.undefined, size)))
        return c.report.find("uninitialised", call, "has an index or a mask that comes from bytes never written");
    for (int at = 0; at < kVector; at += size) {
        if (!test(active, at)) continue;
        int64_t place = 0;
        memcpy(&place, index.bytes + at, size);
        if (place < 0 || place >= elements) {
            c.report.find("out-of-bounds", call, "has index %lld, and its UB buffer ends after %lld elements",
                          whole(place), whole(elements));
            if (place < 0 || place >= c.physical_bytes()) continue;
        }
        deposit(c, start + place * element, shifted_down(source, at), leading(element), 1, call);
    }
}

void store_unaligned(void* address, const Register& source, Remainder& remainder, int64_t bytes, const Call& call) {
    Core& c = begin_access(kStore, name_of(source), source.origin | remainder.held.origin, call);
    if (!c.within("a length in bytes of", bytes, 0, kVector, call)) return;
    remainder.held.origin = consume(c, kStore, source.origin, leading(bytes));
    remainder.held.origin.makers = 0;
    remainder.name = c.function.name;
    const int64_t at = offset_of(c, address);
    // Bytes kept for another address are lost, as on the chip.
    if (address_of(remainder.address) + remainder.bytes != address_of(address)) remainder.bytes = 0;
    const int ready = int(std::max<int64_t>((at + bytes) / kBlock * kBlock - at, 0));
    if (ready) {
        deposit(c, at - remainder.bytes, remainder.held, leading(remainder.bytes), 1, call);
        deposit(c, at, source, leading(ready), 1, call);
        remainder.bytes = 0;
    }
    if (!remainder.bytes) remainder.address = static_cast<char*>(address) + ready;
    remainder.held.undefined = remainder.held.undefined & leading(remainder.bytes);
    for (int i = ready; i < bytes && remainder.bytes < kBlock; ++i, ++remainder.bytes) {
        remainder.held.bytes[remainder.bytes] = source.bytes[i];
        set(remainder.held.undefined, remainder.bytes, test(source.undefined, i));
    }
}

void store_remainder(Remainder& remainder, const Call& call) {
    Core& c = begin_access(kStore, remainder.name, remainder.held.origin, call);
    if (!remainder.bytes) return;
    deposit(c, offset_of(c, remainder.address), remainder.held, leading(std::exchange(remainder.bytes, 0)), 1, call);
}

}  // namespace bn3dlab::emu
