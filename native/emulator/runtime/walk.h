// The elements that a tensor-level call touches in each operand, one repeat at a time.
#pragma once
#include "arithmetic.h"
#include "core.h"

namespace bn3dlab::emu {

// Where an operand's repeats lie in the host's memory.
struct Source {
    const uint8_t* first;
    int64_t pitch = 0;
    bool one_block = false;  // which stands for all eight

    HOT const uint8_t* at(int64_t repeat, Register& spare) const {
        if (one_block) splat_block(spare.bytes, first + repeat * pitch);
        return one_block ? spare.bytes : first + repeat * pitch;
    }
};

class Walk {
public:
    // `size` is that of the widest element. This also does to the mask register what the call does.
    Walk(Core& c, const Extent& extent, int size, const Call& call)
        : c_(c), dense_(!extent.strided), size_(size), lanes_(kVector / size), call_(call) {
        Modes& modes = c.block.modes;
        if (dense_) {
            count(extent.count);
            if (!c.chip.registers) restore_mask(c);
            return;
        }
        if (modes.counter) {
            count_by_mask(extent);
            return;
        }
        repeats = extent.repeats;
        legal = c.within("repeatTime", repeats, 0, 255, call);
        if (extent.own_mask) {
            legal = legal && c.within("mask", int64_t(extent.leading), 0, lanes_, call);
            const Bits first = leading(legal ? int64_t(extent.leading) : 0);
            set_vector_mask(extent.lanes[1] | first.words[1], extent.lanes[0] | first.words[0]);
        } else if (!modes.mask_known) {
            c.report.find("state", call, "uses the mask that the last kernel left: call SetVectorMask or InitSocState");
        }
        mask_ = Bits{{modes.mask[0], modes.mask[1]}} & leading(lanes_);
        if (extent.own_mask && legal) mask_ = mask_ | leading(int64_t(extent.leading));
        bytes_ = one_per_byte(mask_, size);
        leading_ = lanes_in_a_row(mask_);
    }

    // On the 910B a call with a count ends by going back to normal mode and a full mask.
    static void restore_mask(Core& c) {
        c.block.modes.counter = false;
        set_vector_mask(~0ull, ~0ull);
    }

    // From here on two elements count as one, as beside a 4-bit type.
    void pair_up() {
        if (legal && (count_ >= 0 ? count_ % 2 : any(bytes_ ^ enabled(bytes_, 2 * size_)))) {
            misuse("has an odd count of 4-bit elements, or a mask that splits a byte", call_);
            legal = false;
        }
        size_ *= 2, lanes_ /= 2;
        if (count_ > 0) count_ /= 2;
        mask_ = one_per_lane(bytes_, size_);
        leading_ = lanes_in_a_row(mask_);
    }

    int size_of(const Operand& operand) const { return operand.size ? operand.size : size_; }
    int lanes() const { return lanes_; }
    bool empty() const { return !repeats || !any(active(0, size_)); }

    // How many bytes the repeat's elements take from its start. Negative if the mask has gaps.
    HOT int run(int64_t repeat, int size) const {
        return size * (count_ >= 0 ? int(std::min<int64_t>(count_ - repeat * lanes_, lanes_)) : leading_);
    }

    Bits active(int64_t repeat, int size) const {
        if (leading_ >= 0) return leading(run(repeat, size));
        return size == size_ ? bytes_ : one_per_byte(mask_, size);
    }

    int64_t span(const Operand& operand) const {
        int64_t end = 0;
        // Strides are not negative, so the end is in the last repeat, or in the last whole one.
        each_range(operand, std::max<int64_t>(repeats - 2, 0), [&](int64_t, int64_t to) { end = std::max(end, to); });
        return end;
    }

    bool admits(const Operand& operand, Use use) const {
        return legal && c_.within("a block stride of", operand.block_stride, 0, 65535, call_) &&
               (repeats < 2 || c_.within("a repeat stride of", operand.repeat_stride, 0, 65535, call_)) &&
               c_.admits(operand.local, span(operand), kBlock, use, call_);
    }

    void touch(const Operand& operand, Use use) const {
        VectorWork& work = c_.record.work;
        const int64_t blocks = std::max(lanes_ * size_of(operand) / kBlock, 1);
        const Stride stride{operand.local.at / kBlock, blocks, operand.block_stride,
                            dense_ ? blocks : operand.repeat_stride};
        if (use == Use::Write) work.target = stride, work.known_target = true;
        if (use == Use::Read && work.known_sources < 2) work.sources[work.known_sources++] = stride;
        each_range(operand, 0, [&](int64_t from, int64_t to) {
            c_.touch(operand.local, operand.local.at + from, operand.local.at + to, use);
        });
    }

    // The short way, which most calls take: each repeat is one run of bytes, and all that it reads is defined.
    bool is_plain(const Operand& target, std::initializer_list<const Operand*> sources) const {
        bool plain = leading_ >= 0 && target.block_stride == 1;
        for (const Operand* source : sources) {
            if (!source) continue;
            if (!plain || source->block_stride > 1) return false;
            const Local& local = source->local;
            each_range(*source, 0, [&](int64_t from, int64_t to) {
                plain = plain && local.at + to <= local.end && c_.ub.is_defined(local.at + from, to - from);
            });
        }
        return plain;
    }

    Source source(const Operand& operand) const {
        return {c_.ub.bytes + operand.local.at, pitch(operand), !operand.block_stride};
    }

    // `compute` fills a register's bytes for one repeat.
    template <class F>
    INLINED void write_plain(const Operand& target, F compute) const {
        const int size = size_of(target), most = run(0, size), least = run(repeats - 1, size);
        const int64_t last = repeats - 1, step = pitch(target);
        uint8_t* at = c_.ub.bytes + target.local.at;
        alignas(64) uint8_t part[kVector];
        for (int64_t repeat = 0; repeat <= last; ++repeat, at += step) {
            const int bytes = repeat < last ? most : least;
            compute(bytes == kVector ? at : part, repeat);
            if (bytes < kVector) memcpy(at, part, bytes);
        }
        each_range(target, 0,
                   [&](int64_t from, int64_t to) { c_.ub.define(target.local.at + from, target.local.at + to); });
    }

    void read(Register& into, const Operand& operand, int64_t repeat) const {
        const int size = size_of(operand), end = end_of(active(repeat, size));
        const int64_t first = start(operand, repeat, 0);
        if (operand.block_stride == 1)
            return c_.ub.read(into, first, std::min<int64_t>(end, operand.local.end - first), size);
        into.undefined = kNone;
        for (int block = 0; block * kBlock < end; ++block) {
            const int64_t at = start(operand, repeat, block);
            memcpy(into.bytes + block * kBlock, c_.ub.bytes + at, kBlock);
            const Bits lost = at < operand.local.end ? c_.ub.undefined(at, kBlock, size) : leading(kBlock);
            into.undefined.words[block / 2] |= lost.words[0] << block % 2 * kBlock;
        }
    }

    void write(const Operand& operand, int64_t repeat, const Register& value) const {
        const Bits where = active(repeat, size_of(operand));
        if (operand.block_stride == 1) return c_.ub.write(start(operand, repeat, 0), value, where);
        for (int block = 0; block * kBlock < end_of(where); ++block)
            c_.ub.write(start(operand, repeat, block), shifted_down(value, block * kBlock), {{in_block(where, block)}});
    }

    // Repeats are pipelined, so none may read what an earlier one writes, unless the call `accumulates`.
    // Within one repeat, a block may be written only where the same block of the source lies.
    void check_overlap(const Operand& target, const Operand& source, bool accumulates = false) const {
        const int64_t begin = target.local.at;
        if (begin >= source.local.end || source.local.at >= target.local.end) return;  // only an overrun joins them
        const bool same_size = size_of(target) == size_of(source);
        if (same_size && begin == source.local.at && (dense_ || is_in_place(target, source))) return;
        const int64_t end = begin + span(target);
        if (begin >= source.local.at + span(source) || source.local.at >= end) return;
        std::vector<int32_t> written((end - begin) / kBlock + 1, -1);  // by which repeat and block first
        constexpr int kBlocks = kVector / kBlock;
        for (int64_t repeat = 0; repeat < repeats; ++repeat) {
            const Bits to = active(repeat, size_of(target)), from = active(repeat, size_of(source));
            for (int block = 0; block < kBlocks; ++block) {
                if (!in_block(to, block)) continue;
                int32_t& first = written[(start(target, repeat, block) - begin) / kBlock];
                if (first < 0) first = int32_t(repeat * kBlocks + block);
            }
            for (int block = 0; block < kBlocks; ++block) {
                const int64_t at = start(source, repeat, block);
                const int32_t writer =
                    in_block(from, block) && at >= begin && at < end ? written[(at - begin) / kBlock] : -1;
                if (writer >= 0 && writer / kBlocks < repeat && !accumulates) {
                    return c_.report.find("api-limit", call_,
                                          "reads byte %lld of UB in repeat %lld, which its repeat %d writes", whole(at),
                                          whole(repeat), writer / kBlocks);
                }
                if (writer >= 0 && writer / kBlocks == repeat && writer % kBlocks != block && same_size)
                    return misuse("writes blocks that partly overlap its source within one repeat", call_);
            }
        }
    }

    HOT int64_t start(const Operand& operand, int64_t repeat, int block) const {
        return operand.local.at + repeat * pitch(operand) + block * operand.block_stride * kBlock;
    }

    int64_t repeats = 0;
    bool legal = true;

private:
    int64_t pitch(const Operand& operand) const {
        return dense_ ? lanes_ * size_of(operand) : operand.repeat_stride * kBlock;
    }
    static int lanes_in_a_row(const Bits& mask) { return any(mask ^ leading(end_of(mask))) ? -1 : end_of(mask); }

    // Of operands that start together: each repeat has bytes of its own, the same in both.
    bool is_in_place(const Operand& target, const Operand& source) const {
        if (target.block_stride != 1 || source.block_stride != 1) return false;
        return repeats == 1 || (target.repeat_stride == source.repeat_stride &&
                                target.repeat_stride * kBlock >= end_of(active(0, size_of(target))));
    }

    void count(int64_t elements) {
        legal = c_.within("count", elements, 0, INT32_MAX, call_);
        count_ = legal ? elements : 0;
        repeats = (count_ + lanes_ - 1) / lanes_;
    }

    // In counter mode the mask is a number of elements, and repeatTime counts for nothing.
    void count_by_mask(const Extent& extent) {
        Modes& modes = c_.block.modes;
        if (extent.own_mask) set_vector_mask(0, extent.leading | extent.lanes[0]);
        count(int64_t(modes.mask[0]));
        if (!extent.own_mask || extent.repeats < 2 || extent.repeats == repeats || !modes.counter_call) return;
        c_.report.find("state", call_,
                       "has its mask read as a count of %lld elements, and its repeatTime of %lld ignored, "
                       "because counter mode is still on from %s. Call SetMaskNorm first",
                       whole(count_), whole(extent.repeats), describe(*modes.counter_call).c_str());
        modes.counter_call.reset();  // one fault gives one finding
    }

    // Visits the operand's byte ranges, from its start.
    template <class F>
    void each_range(const Operand& operand, int64_t first_repeat, F visit) const {
        if (dense_) return visit(0, count_ * size_of(operand));
        int64_t from = 0, to = 0;
        const auto add = [&](int64_t low, int64_t high) {
            if (low < from || low > to) {
                visit(from, to);
                from = to = low;
            }
            to = std::max(to, high);
        };
        const int size = size_of(operand);
        if (!first_repeat && repeats && operand.block_stride == 1 && run(0, size) == pitch(operand))  // they abut
            return visit(0, (repeats - 1) * pitch(operand) + run(repeats - 1, size));
        for (int64_t repeat = first_repeat; repeat < repeats; ++repeat) {
            if (!operand.repeat_stride && repeat > first_repeat) break;
            if (const int bytes = run(repeat, size); bytes > 0 && uint64_t(operand.block_stride) <= 1) {
                const int64_t at = start(operand, repeat, 0) - operand.local.at;
                add(at, at + std::min(bytes, operand.block_stride ? kVector : kBlock));
                continue;
            }
            const Bits where = active(repeat, size);
            for (int block = 0; block < kVector / kBlock; ++block) {
                const int64_t at = start(operand, repeat, block) - operand.local.at;
                if (const uint32_t bytes = in_block(where, block))
                    add(at + __builtin_ctz(bytes), at + kBlock - __builtin_clz(bytes));
            }
        }
        visit(from, to);
    }

    Core& c_;
    bool dense_;
    int size_, lanes_;
    Call call_;
    int64_t count_ = -1;  // negative if the mask picks the lanes
    int leading_ = 0;     // how many the mask then picks; negative unless they are the first
    Bits mask_ = {}, bytes_ = {};
};

// Checks and records the operands that are present. Returns false if there is nothing to do, or the call is refused.
inline bool begin_walk(Core& c, const Walk& walk, const Operand* target, const Operand* a, const Operand* b,
                       const Call& call) {
    if (c.passes_over(call) || (walk.legal && walk.empty())) return false;
    for (const Operand* operand : {target, a, b}) {
        if (!operand || walk.admits(*operand, operand == target ? Use::Write : Use::Read)) continue;
        if (target) assume_defined(c, target->local);
        return false;
    }
    c.begin(kVectorPipe, call);
    if (a) walk.touch(*a, Use::Read);
    if (b) walk.touch(*b, Use::Read);
    if (target) walk.touch(*target, Use::Write);
    return true;
}

// Completes the record of a tensor-level call.
inline void charge(Core& c, Demand demand, int64_t repeats, int loads) {
    VectorWork& work = c.record.work;
    work.demand = demand;
    work.repeats = repeats;
    work.loads = loads;
    c.emit();
}

}  // namespace bn3dlab::emu
