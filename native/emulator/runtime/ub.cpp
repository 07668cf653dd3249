// The bytes of UB, and which of them were never written.
#include "memory.h"

namespace bn3dlab::emu {

void blend_part(uint8_t* target, const uint8_t* source, const Bits& where) {
    for (int i = 0; i < 4; ++i) {
        if (where.words[i] == ~0ull) {
            memcpy(target + 64 * i, source + 64 * i, 64);
            continue;
        }
        for (uint64_t word = where.words[i]; word; word &= word - 1) {
            const int at = 64 * i + __builtin_ctzll(word);
            target[at] = source[at];
        }
    }
}

void Bitmap::fill(int64_t from, int64_t to, bool on) {
    while (from < to) {
        const int64_t count = std::min(to - from, 64 - (from & 63));
        const uint64_t mask = ~0ull >> (64 - count) << (from & 63);
        words_[from >> 6] = on ? words_[from >> 6] | mask : words_[from >> 6] & ~mask;
        from += count;
    }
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
    memcpy(into.bytes, bytes + from, kVector);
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
