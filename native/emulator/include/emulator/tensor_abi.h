// What the calls on LocalTensors ask of the runtime.
#pragma once
#include "abi.h"

#pragma GCC visibility push(default)
namespace bn3dlab::emu {

struct Operand {
    Local local;
    int64_t block_stride = 1, repeat_stride = 8;  // in blocks
    int size = 0;                                 // of an element, if the operands differ in it
};

// Either `count` dense elements, or `repeats` times the elements of a mask.
struct Extent {
    int64_t count = 0;
    bool strided = false;
    int64_t repeats = 0;
    uint64_t lanes[2] = {};
    uint64_t leading = 0;  // a mask given as a number of lanes
    bool own_mask = true;  // else the call takes the one that is set
};

// An absent operand is the scalar.
void tensor_compute(Operation, const Operand& target, const Operand* a, const Operand* b, uint64_t scalar,
                    const Extent&, Call);
void tensor_copy(Type, Operand target, Operand source, Extent, Call);
void tensor_refill(Type, const Local& target, uint64_t scalar, int64_t count, Call);  // then V_MTE3
void tensor_index(Type, const Operand& target, uint64_t first, const Extent&, Call);
void tensor_cast(Conversion, Operand target, Operand source, const Extent&, Call);
void tensor_compare(Relation, Type, const Local& bits, const Operand& a, const Operand* b, uint64_t scalar, Extent,
                    Call);
void tensor_select(Type, const Operand& target, const Local& bits, bool same_bits, const Operand* a, const Operand* b,
                   uint64_t scalar, const Extent&, Call);
void tensor_broadcast(int size, const Operand& target, const Local& source, int64_t repeats, Call);
void tensor_dropout(Type, const Local& target, const Local& source, const Local& bits, const Local* scratch, float keep,
                    uint64_t scale, int64_t count, bool dense, Call);

enum class Listing : uint8_t { ValueIndex, IndexValue, Value, Index };  // in ReduceOrder's order

struct Reduction {
    Op op;
    Type type;
    Listing order = Listing::Value;
    int group = 0;  // lanes for each result
};

void tensor_reduce_groups(const Reduction&, const Local& target, int64_t target_stride, const Operand&, const Extent&,
                          Call);
void tensor_reduce(const Reduction&, bool in_turn, const Local& target, const Operand& source, const Local& scratch,
                   const Extent&, Call);
bool read_accumulator(void* value, int size);  // returns whether it is undefined

// A composite call is one record, and its header computes its values element by element: see composite.h.

struct Rows {
    int64_t bytes, count = 1, pitch = 0;
};

void composite_begin(Call);
bool composite_touch(const Local&, const Rows&, int alignment, bool write, Call);
bool composite_aligned(const Local&, Call);
void composite_scratch(const Local&, int64_t bytes, Call);
void check_scratch(int64_t room, int64_t least, bool given, Call);
bool composite_emit(int steps, int64_t bytes);
bool computes_values();
bool saturates();
bool read_element(int64_t at, void* value, int size);  // returns whether it is undefined
bool read_bit(int64_t at, int bit, bool& value);       // likewise
void write_element(int64_t at, const void* value, int size, bool undefined);
bool is_undefined(uint64_t scalar, int size);
Local local_at(uint64_t address);  // from GetPhyAddr

}  // namespace bn3dlab::emu
#pragma GCC visibility pop
