// The values of vector instructions, on one register's worth of bytes.
#pragma once
#include "../include/emulator/numbers.h"
#include "bits.h"

namespace bn3dlab::emu {

inline int lanes_of(Type type) { return kVector / size_of(type); }
inline bool reads_target(Op op) { return op == Op::MulAddDst || op == Op::MulDstAdd; }

void splat(Register& into, uint64_t scalar, int size);
void splat_block(uint8_t* out, const uint8_t* block);
void count_lanes(Register& into, Type, int64_t first, int step);  // first, first + step, ...

// All lanes. `out` may be an operand.
void evaluate(const Operation&, uint8_t* out, const uint8_t* old, const uint8_t* a, const uint8_t* b, bool saturate);

HOT void apply(const Operation& operation, Register& out, const Register& old, const Register& a, const Register& b,
               bool saturate) {
    const bool accumulates = reads_target(operation.op);
    if (any(a.undefined) || any(b.undefined) || (accumulates && any(old.undefined))) {
        out.undefined =
            touched(a.undefined | b.undefined | (accumulates ? old.undefined : kNone), size_of(operation.type));
    } else {
        out.undefined = kNone;
    }
    evaluate(operation, out.bytes, old.bytes, a.bytes, b.bytes, saturate);
}

// Sets the lowest bit of each element for which the relation holds.
Bits relate(Relation, Type, const Register& a, const Register& b);

// Converts as many leading elements as the wider type has lanes. Undefined bytes are the caller's to carry over.
// The first of two 4-bit elements is in the low half of their byte.
void convert(const Conversion&, uint8_t* out, const uint8_t* in);

// As a register's cast does it: each narrow element has its place in a wide lane. `out` may be `in`.
void convert_lanes(const Conversion&, uint8_t* out, const uint8_t* in);

// The bytes that a cast takes as one: beside a byte of two 4-bit elements, the other side has two as well.
inline int cast_size(Type type, Type other) { return size_of(type) * (is_nibble(other) ? 2 : 1); }

// Lane i of `out` takes lane sources[i] of `in`, or zero if that is negative. They are different registers.
void shuffle_lanes(Register& out, const Register& in, int size, const int16_t* sources);

template <class F>
inline void shuffle(Register& out, const Register& in, int size, F source) {
    int16_t sources[kVector];
    for (int i = 0; i < kVector / size; ++i) sources[i] = int16_t(source(i));
    shuffle_lanes(out, in, size, sources);
}

// Element i goes to lane i * ratio + part, with zeros between. thin() is the reverse.
void stretch(Register& out, const Register& in, int size, int ratio, int part);
void thin(Register& out, const Register& in, int size, int ratio, int part);
void stretch(uint8_t* out, const uint8_t* in, int size, int ratio, int part);
void thin(uint8_t* out, const uint8_t* in, int size, int ratio, int part);
Register shifted_down(const Register&, int bytes);

// Writes the enabled elements of `value`. The others become zero, or stay if merging.
void commit(Register& target, const Register& value, const Bits& active, const Bits& unsure, bool merging);

// Folds each `group` of lanes pairwise, as the chip's adder tree does, into the leading lanes. The others are zero.
Register fold(Op, Type, const Register& in, const Bits& active, int group, bool saturate);

// The first enabled lane that holds the value in lane 0 of `wanted`.
int lane_holding(const Register& in, const Bits& active, const Register& wanted, int size);

// Puts as many clear bits after each `group` of bits of one half. The reverse keeps the even or the odd groups of two
// sets.
Bits spaced(const Bits&, int half, int group);
Bits unspaced(const Bits& low, const Bits& high, int part, int group);

// One bit for each element, from a bit for each byte, and back.
Bits one_per_lane(const Bits& bytes, int size);
Bits one_per_byte(const Bits& lanes, int size);

}  // namespace bn3dlab::emu
