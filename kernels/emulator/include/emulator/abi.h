// What the API headers ask of the runtime. The headers only check types and describe each instruction,
// so that a variant builds quickly and the runtime is compiled once.
#pragma once
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)
namespace bn3dlab::emu {

struct Site {
    const char* file;
    int line;
};

// As a default argument, this is the caller's place.
inline Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) { return {file, line}; }

// An API call, as findings and the timeline name it.
struct Call {
    const char* name;
    Site site;
};

constexpr int kBlock = 32, kVector = 256;

enum Pipe : uint8_t { kScalarPipe, kVectorPipe, kLoadPipe, kStorePipe, kPipes };
enum class Type : uint8_t { U8, I8, U16, I16, F16, BF16, U32, I32, F32, None };
enum class Rounding : uint8_t { None, Even, Floor, Ceil, Away, Zero, Odd };  // in RoundMode's order

constexpr int size_of(Type type) { return type <= Type::I8 ? 1 : type <= Type::BF16 ? 2 : 4; }
constexpr bool is_float(Type type) { return type == Type::F16 || type == Type::BF16 || type == Type::F32; }

enum class Op : uint8_t {
    Move,
    Add,
    Sub,
    Mul,
    Max,
    Min,
    And,
    Or,
    Xor,
    Not,
    ShiftLeft,
    ShiftRight,
    Abs,
    Neg,
    Relu,
    LeakyRelu,
    MulAddDst,
    MulDstAdd,  // these two also read the destination
    Div,
    Sqrt,
    Rsqrt,
    Reciprocal,
    Exp,
    Ln,  // these take subnormals as zero, unless told otherwise
};
enum class Relation : uint8_t { LT, GT, EQ, LE, GE, NE };  // in CMPMODE's order

struct Operation {
    Op op;
    Type type;
    bool merging = false;
    bool exact = false;
    bool subnormals = false;
};

struct Conversion {
    Type to, from;
    Rounding rounding;
    int part = 0;           // where the narrower element sits in the wider lane
    bool saturate = false;  // counts only while control bit 60 is clear
    bool merging = false;
};

// Launches

struct Build {
    const char* chip;  // its row of chips.toml, as name=value words
    bool auto_sync;
};
void launch(const Build&, Call, int64_t blocks, void (*kernel)(void*), void* arguments);
int64_t block_index();
int64_t block_count();
double chip_constant(const Build&, const char* name);
int64_t& control_register();

void* allocate_global(size_t bytes, Site);
bool free_global(void*);
bool host_access(const void* address, size_t bytes, bool write, Call);

// Buffers and ordering

// A place in UB and the buffer around it, as byte offsets.
struct Local {
    int64_t at = 0, begin = 0, end = 0;
    int buffer = -1;
};

struct Global {
    char* base = nullptr;  // names the allocation, however far `offset` strays
    int64_t offset = 0;
    bool bypass_reads = false, bypass_writes = false;
};

Local init_buffer(int64_t bytes, Call);
Local place_buffer(int64_t at, int64_t bytes, Call);
int init_queue(Pipe producer, Pipe consumer, int depth, int buffers, int64_t bytes, Call);
void release_buffers() noexcept;
char* expose(const Local&);

Local queue_alloc(int queue, Call);
void queue_push(int queue, const Local&, Call);
Local queue_pop(int queue, Call);
void queue_free(int queue, const Local&, Call);
struct QueueCounts {
    int queued, idle, depth;
};
QueueCounts queue_counts(int queue, Call);

void set_flag(Pipe from, Pipe to, int id, Call);
void wait_flag(Pipe from, Pipe to, int id, Call);
int event_id(Pipe from, Pipe to, bool reserve, Call);
void release_event_id(Pipe from, Pipe to, int id);
void barrier(Pipe);  // kPipes for all

// Copies

struct Runs {
    int64_t count, bytes;
    int64_t source_gap, target_gap;  // in bytes, after a run; in UB, after its last block
    int element;
    bool padded = false;  // DataCopyPad
    bool compact = false;
    bool fill = false;
    int left = 0, right = 0;  // bytes
    uint64_t value = 0;
};

struct Loop {
    int64_t size, source_stride, target_stride, left, right;  // in elements
};

void copy_in(const Local&, const Global&, const Runs&, Call);
void copy_out(const Global&, const Local&, const Runs&, Call);
void copy_local(const Local& target, const Local& source, const Runs&, Call);
void copy_loops(const Local&, const Global&, const Loop*, int rank, int element, uint64_t padding, Call);
void set_atomic(Op, Type);  // Op::Move for none
void scalar_access(const Local&, void* value, int bytes, bool write, Call);
void scalar_access(const Global&, void* value, int bytes, bool write, Call);

// Tensor-level compute

void misuse(const char* problem, Call);  // an api-limit finding

struct Operand {
    Local local;
    int block_stride = 1, repeat_stride = 8;  // in blocks
};

// Either `count` dense elements, or `repeats` times the elements of `lanes`.
struct Extent {
    int64_t count = 0;
    bool strided = false;
    int64_t repeats = 0;
    uint64_t lanes[2] = {};
    uint64_t leading = 0;  // a mask given as a number of lanes
};

// An absent operand is the scalar.
void tensor_compute(Operation, const Operand& target, const Operand* a, const Operand* b, uint32_t scalar,
                    const Extent&, Call);
void tensor_cast(Conversion, const Local& target, const Local& source, int64_t count, Call);
void tensor_reduce_repeats(Op, Type, const Local& target, int target_stride, const Operand&, const Extent&, Call);
void tensor_reduce(Op, Type, const Local& target, const Local& source, const Local& scratch, int64_t count, Call);
void tensor_compare(Relation, Type, const Local& bits, const Local& a, const Local* b, uint32_t scalar, int64_t count,
                    Call);
void tensor_select(Type, const Local& target, const Local& bits, const Local& a, const Local* b, uint32_t scalar,
                   int64_t count, Call);

// Registers

// One bit for each byte of a register.
struct Bits {
    uint64_t words[4];
};

struct Origin {
    uint64_t loads = 0;  // the recent loads that these lanes derive from
    uint32_t ready = 0;  // the cycle at which the value exists, were issue unlimited
};

struct Register {
    alignas(8) uint8_t bytes[kVector] = {};
    Bits undefined = {{~0ull, ~0ull, ~0ull, ~0ull}};
    Origin origin;
};

struct Mask {
    Bits on = {};
    Bits undefined = {{~0ull, ~0ull, ~0ull, ~0ull}};
    Origin origin;
};

// The bytes that an unaligned store keeps back until their block is complete.
struct Remainder {
    Register held;
    char* address = nullptr;
    int bytes = 0;
};

enum class Spread : uint8_t { Dense, Unaligned, Element, Block, ElementToBlock, Unpack, Unpack4, Upsample };
enum class Gathering : uint8_t { Dense, First, Pack, Pack4 };

void enter_vector_function(Call);
void leave_vector_function() noexcept;
void memory_barrier(bool stores_before_loads, Call);

void load(Register&, const void*, Spread, int size, Call);
void load_pair(Register& even, Register& odd, const void*, int size, Call);
void load_blocks(Register&, const void*, int64_t stride, const Mask&, int size, Call);
void load_mask(Mask&, const void*, bool upsample, Call);
void gather(Register&, const void*, const Register& index, const Mask&, int size, Call);
void store(void*, const Register&, const Mask&, Gathering, int size, Call);
void store_pair(void*, const Register& even, const Register& odd, int size, Call);
void store_blocks(void*, const Register&, int64_t stride, const Mask&, int size, Call);
void store_mask(void*, const Mask&, Call);
void store_unaligned(void*, const Register&, Remainder&, int64_t bytes, Call);
void store_remainder(Remainder&, Call);

// An absent operand is the scalar, and an absent mask is all lanes.
void compute(const Operation&, Register&, const Register* a, const Register* b, uint32_t scalar, const Mask*, Call);
void cast(const Conversion&, Register&, const Register&, const Mask&, Call);
void compare(Relation, Type, Mask&, const Register& a, const Register* b, uint32_t scalar, const Mask&, Call);
void select(Register&, const Register& a, const Register& b, const Mask&, int size, Call);
void reduce(Op, Type, Register&, const Register&, const Mask&, Call);
void arange(Type, Register&, uint32_t start, bool decreasing, Call);
void broadcast(Register&, const Register&, bool highest, const Mask&, int size, bool merging, Call);
void interleave(Register& low, Register& high, const Register& a, const Register& b, int size, bool undo, Call);
Mask make_mask(int size, uint32_t lanes, int step, Call);
void mask_logic(Op, Mask&, const Mask& a, const Mask& b, const Mask& governing, Call);
void mask_select(Mask&, const Mask& a, const Mask& b, const Mask& choice, Call);

}  // namespace bn3dlab::emu
#pragma GCC visibility pop
