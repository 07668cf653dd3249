// The bytes of UB, and which of them were never written.
#include "memory.h"

namespace bn3dlab::emu {

void blend_part(uint8_t* target, const uint8_t* source, const Bits& where) {
    if (const int end = end_of(where); !any(where ^ leading(end))) return void(memmove(target, source, end));
    each_lane<uint64_t>(target, [&](size_t i) {
        // Byte k keeps bit k of eight, and carries it into its top bit.
        const uint64_t own = uint64_t{lane_at<uint8_t>(where.words, i)} * 0x0101010101010101 & 0x8040201008040201;
        const uint64_t tops = (own + 0x7f7f7f7f7f7f7f7f) & 0x8080808080808080, bytes = tops | (tops - (tops >> 7));
        return (lane_at<uint64_t>(source, i) & bytes) | (lane_at<uint64_t>(target, i) & ~bytes);
    });
}

void Bitmap::fill(int64_t from, int64_t to, bool on) {
    if (from >= to) return;
    uint64_t *const first = &words_[from >> 6], *const last = &words_[(to - 1) >> 6];
    const uint64_t head = ~0ull << (from & 63), tail = ~0ull >> (-to & 63);
    const auto change = [=](uint64_t& word, uint64_t mask) { word = on ? word | mask : word & ~mask; };
    if (first == last) return change(*first, head & tail);
    change(*first, head);
    memset(first + 1, on ? 0xff : 0, (last - first - 1) * sizeof *first);
    change(*last, tail);
}

void poison(uint8_t* base, int64_t from, int64_t to) {
    for (int64_t at = from; at < to; ++at) base[at] = poison_at(at);
}

void Ub::reset(int64_t size) {
    // The slack lets a whole register be copied from any offset.
    words_.assign(size / 2 + 2 * kVector, kPoison);
    // Aligned as on the chip, so that a kernel's own address arithmetic holds.
    bytes = reinterpret_cast<uint8_t*>((reinterpret_cast<uintptr_t>(words_.data()) + kVector - 1) / kVector * kVector);
    undefined_.reset(size + kVector, true);
    partial_.clear();
    kept_.clear();
    keeps_values = false;
}

void Ub::mark_undefined(int64_t from, int64_t to) {
    undefined_.fill(from, to, true);
    if (!kept_.empty() && from < to) memset(&kept_[from], 0, to - from);
    forget_partial(from, to);
}

void Ub::undefine(int64_t from, int64_t to) {
    mark_undefined(from, to);
    poison(bytes, from, to);
}

void Ub::lose(int64_t at) {
    if (!keeps_values) return void(bytes[at] = poison_at(at));
    if (kept_.empty()) kept_.resize(2 * words_.size());
    kept_[at] = bytes[at] ^ poison_at(at);
}

void Ub::taint(int64_t from, int64_t to) {
    mark_undefined(from, to);
    for (int64_t at = from; at < to; ++at) lose(at);
}

Bits Ub::still_undefined(int64_t from, const Bits& marked, int element) {
    const int64_t grain = std::max(element, 2);
    for (int64_t at = from + first_of(marked), end = from + end_of(marked); at < end; ++at) {
        const uint8_t left = poison_at(at) ^ (kept_.empty() ? 0 : kept_[at]);
        if (bytes[at] != left && undefined_.at(at)) define(at / grain * grain, at / grain * grain + grain);
    }
    return undefined_.get(from) & marked;
}

void Ub::read(Register& into, int64_t from, int64_t count, int element) {
    copy_vector(into.bytes, bytes + from);
    into.undefined = undefined(from, count, element) | ~leading(count);
}

void Ub::write(int64_t at, const Register& value, const Bits& where) {
    blend(bytes + at, value.bytes, where);
    undefined_.put(at, value.undefined, where);
    const Bits lost = value.undefined & where;
    if (!any(lost)) return;
    for (int i = first_of(lost), end = end_of(lost); i < end; ++i) {
        if (test(lost, i)) lose(at + i);
    }
    forget_partial(at + first_of(lost), at + end_of(lost));
}

void Ub::move(int64_t to, int64_t from, int64_t count, int64_t known) {
    for (int64_t at = 0; at < count; at += kVector) {
        Register value;
        read(value, from + at, std::min(count, known) - at, 1);
        write(to + at, value, leading(count - at));
    }
}

void Ub::forget_partial(int64_t from, int64_t to) {
    size_t kept = 0;
    for (const PartialByte& byte : partial_) {
        if (byte.at < from || byte.at >= to) partial_[kept++] = byte;
    }
    while (partial_.size() > kept) partial_.pop_back();
}

MaskBytes Ub::read_mask(int64_t from, int count) {
    uint8_t on[kBlock] = {}, unsure[kBlock] = {};
    const Bits lost = undefined(from, count, 1);
    memcpy(on, bytes + from, count);
    for (int i = 0; i < count; ++i) unsure[i] = test(lost, i) ? 0xff : 0;
    for (const PartialByte& byte : partial_) {
        const int64_t i = byte.at - from;
        if (i >= 0 && i < count && unsure[i]) on[i] = byte.on, unsure[i] = byte.undefined;
    }
    MaskBytes result;
    memcpy(result.on.words, on, kBlock);
    memcpy(result.undefined.words, unsure, kBlock);
    return result;
}

void Ub::write_mask(int64_t at, int count, const MaskBytes& mask) {
    uint8_t unsure[kBlock];
    memcpy(unsure, mask.undefined.words, kBlock);
    memcpy(bytes + at, mask.on.words, count);
    define(at, at + count);
    for (int i = 0; i < count; ++i) {
        if (!unsure[i]) continue;
        const PartialByte byte{at + i, bytes[at + i], unsure[i]};
        undefine(at + i, at + i + 1);
        if (unsure[i] != 0xff) partial_.push_back(byte);
    }
}

}  // namespace bn3dlab::emu
