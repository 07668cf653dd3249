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

// The place to which a call returns. bn3dlab/emulator/results.py turns "@library:offset" into a file and a line.
Site site_of(const void* code);

// An API call, as findings and the timeline name it.
struct Call {
    const char* name;
    Site site;
};

constexpr int kBlock = 32, kVector = 256;

enum Pipe : uint8_t { kScalarPipe, kVectorPipe, kLoadPipe, kStorePipe, kPipes };
// clang-format off
enum class Type : uint8_t { U8, I8, U16, I16, F16, BF16, U32, I32, F32, U64, I64,
                            C32, C64, F64, I4, E2M1, E1M2, E4M3, E5M2, E8M0, HiF8, None };
// clang-format on
enum class Rounding : uint8_t { None, Even, Floor, Ceil, Away, Zero, Odd, Hybrid };  // in RoundMode's order

struct TypeTraits {
    Type type;
    int size;
    bool is_signed;  // false for a float
    bool is_float;   // and has arithmetic
};

// clang-format off
constexpr TypeTraits kTypeTraits[] = {
    {Type::U8, 1, false, false},
    {Type::I8, 1, true, false},
    {Type::U16, 2, false, false},
    {Type::I16, 2, true, false},
    {Type::F16, 2, false, true},
    {Type::BF16, 2, false, true},
    {Type::U32, 4, false, false},
    {Type::I32, 4, true, false},
    {Type::F32, 4, false, true},
    {Type::U64, 8, false, false},
    {Type::I64, 8, true, false},
    {Type::C32, 4, false, false},
    {Type::C64, 8, false, false},
    {Type::F64, 8, false, false},
    {Type::I4, 1, true, false},
    {Type::E2M1, 1, false, false},
    {Type::E1M2, 1, false, false},
    {Type::E4M3, 1, false, false},
    {Type::E5M2, 1, false, false},
    {Type::E8M0, 1, false, false},
    {Type::HiF8, 1, false, false},
    {Type::None, 8, false, false},
};
// clang-format on

constexpr bool has_traits_from(int row) {
    return row > int(Type::None) || (kTypeTraits[row].type == Type(row) && has_traits_from(row + 1));
}
static_assert(has_traits_from(0), "kTypeTraits needs one row for each Type, at that Type's number");

constexpr int size_of(Type type) { return kTypeTraits[int(type)].size; }
constexpr bool is_signed(Type type) { return kTypeTraits[int(type)].is_signed; }
constexpr bool is_float(Type type) { return kTypeTraits[int(type)].is_float; }
constexpr bool is_complex(Type type) { return type == Type::C32 || type == Type::C64; }
constexpr bool is_minifloat(Type type) { return type >= Type::E2M1 && type <= Type::HiF8; }
constexpr bool is_nibble(Type type) { return type >= Type::I4 && type <= Type::E1M2; }  // a byte holds two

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
    MulHigh,

    MulAddDst,
    MulDstAdd,  // these two also read the destination
    Div,
    Sqrt,
    Rsqrt,
    Reciprocal,
    Exp,
    Ln,
    Log2,
    Log10,  // these take subnormals as zero, unless told otherwise
};
enum class Relation : uint8_t { LT, GT, EQ, LE, GE, NE };  // in CMPMODE's order

struct Operation {
    Op op;
    Type type;
    bool merging = false;
    bool exact = false;
    bool subnormals = false;
    bool rounded = true;     // an exact mode is correctly rounded, and does not only keep subnormals
    bool rectified = false;  // Relu follows
};

struct Conversion {
    Type to, from;
    Rounding rounding;
    int part = 0;           // where the narrower element sits in the wider lane
    bool saturate = false;  // counts only while control bit 60 is clear
    bool merging = false;
    float scale = 1;        // from int32 to half
    bool keep_nan = false;  // control bit 50: saturation leaves it in e4m3fn and e5m2
};

uint64_t convert_scalar(const Conversion&, uint64_t bits);

// Launches

struct Build {
    const char* chip;  // its row of chips.toml, as name=value words
    bool auto_sync;
    bool inf_nan;  // control bit 48 is set at the start
};
using Stream = uintptr_t;

struct Grid {
    int64_t blocks;
    Stream stream = 0;
    bool harness = false;  // the CPU test harness launches it

    // No API reaches the dynamic UB.
    template <class Count, class Bytes = int, class Handle = int>
    explicit Grid(Count count, const Bytes& = 0, Handle handle = 0)
        : blocks(static_cast<int64_t>(count)), stream((Stream)handle) {}
};

// What the vendor's headers keep in variables of which each core has its own.
struct Locals {
    void* pipe = nullptr;
    uint8_t* workspace = nullptr;
    bool harness = false;
    int64_t squeezed_last = 0, squeezed_stored = 0;  // bytes: of the last Squeeze, and the AR register
    uint16_t merged[4] = {};                         // from each list, by the last MrgSort
};

void launch(const Build&, Call, const Grid&, void (*kernel)(void*), void* arguments);
int64_t block_index();
int64_t block_count();
Locals& locals();
void* host_room(size_t bytes);  // for a header's own work, until the next call
double chip_constant(const Build&, const char* name);
void set_tiling_key(uint64_t);
uint64_t tiling_key(Call);

// The host. With no stream, a call acts at once, or on all streams.

void* allocate_global(size_t bytes, bool zeroed, Call);
bool free_global(void*);
void* allocate_pinned(size_t bytes);
void free_pinned(void*);
bool host_copy(void* target, bool to_device, const void* source, bool from_device, size_t bytes, const Stream*, Call);
bool host_fill(void* target, int value, size_t bytes, const Stream*, Call);
void synchronise(const Stream*);

// Each of these makes an api-limit finding, and the last also ends the block.

bool within(const char* what, int64_t value, int64_t low, int64_t high, Call);
void misuse(const char* problem, Call);
[[noreturn]] void trap(const char* problem, Call);

// Modes

struct CopyLoops {
    int64_t sizes[2] = {1, 1}, source_strides[2] = {}, target_strides[2] = {};  // inner, outer; in bytes

    bool repeats() const { return sizes[0] != 1 || sizes[1] != 1; }
};

void init_soc_state();
int64_t control_bit(int bit);
void set_control_bit(int bit, bool on);
void set_atomic(Op, Type, Call);  // Op::Move for none
void set_mask_mode(bool counter, Call);
void set_vector_mask(uint64_t high, uint64_t low);
void set_dequantise_scale(float);
void set_copy_loops(bool load, const CopyLoops&, Call);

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

// Pool 0 is the TPipe, and as `shared` it means none.
int init_pool(int parent, int shared, int64_t bytes, Call);
void reset_pool(int pool, Call);
Local init_buffer(int pool, int64_t bytes, Call);
Local stack_buffer(Call);  // all of UB that the TPipe has not handed out
// Unless it `reserves` them, bytes past the end of UB are a fault only where they are touched.
Local place_buffer(int64_t at, int64_t bytes, bool reserves, Call);
int init_queue(int pool, Pipe producer, Pipe consumer, int depth, int64_t buffers, int64_t bytes, Call);
void release_buffers() noexcept;
char* expose(const Local&);
char* declare_array(int64_t bytes, Call);  // of `__ubuf__ T name[n]`

Local queue_alloc(int queue, Call);
void queue_push(int queue, const Local&, Pipe from, Pipe to, Call);
Local queue_pop(int queue, Pipe to, Call);
void queue_free(int queue, const Local&, Call);
void queue_free_events(int queue, Call);
struct QueueCounts {
    int queued, idle, depth;
};
QueueCounts queue_counts(int queue, Call);

void set_flag(Pipe from, Pipe to, int id, Call);
void wait_flag(Pipe from, Pipe to, int id, Call);
int event_id(Pipe from, Pipe to, bool reserve, Call);
void release_event_id(Pipe from, Pipe to, int id);
void lock_mutex(Pipe, int id, Call);
void unlock_mutex(Pipe, int id, Call);
int reserve_mutex(Call);
void release_mutex(int id, Call);
void barrier(Pipe, Call = {});  // kPipes for all
void finish_scalar_accesses();

// The blocks that a cross-core flag waits for.
struct Group {
    int64_t first, count;
};
void cross_core_set(Group, int64_t id, Pipe, Call);
void cross_core_wait(int64_t id, Pipe, Call);
void sync_all(Group, bool in_hardware, Call);
void check_sync_space(const Global& counters, const Local& scratch, int64_t cores, Call);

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
    int dropped = 0;  // bytes of a count that fill no block
};

struct Loop {
    int64_t size, source_stride, target_stride, left, right;  // in elements
};

void copy_in(const Local&, const Global&, const Runs&, Call);
void copy_out(const Global&, const Local&, const Runs&, Call);
void copy_local(const Local& target, const Local& source, const Runs&, Call);
void copy_loops(const Local&, const Global&, const Loop*, int rank, int element, uint64_t padding, Call);
// Why a scalar that was read cannot be trusted: it was never written, or it lies past its buffer.
enum class Doubt : uint8_t { None, Integer, Float, Outside };
// Returns `bits`. It is declared pure so that the compiler drops it along with a value that the kernel never uses.
__attribute__((pure)) uint64_t use_scalar(uint64_t bits, Doubt, Call) noexcept;
Doubt scalar_access(const Local&, void* value, int bytes, bool integer, bool write, Call);
Doubt scalar_access(const Global&, void* value, int bytes, bool integer, bool write, Call);
void scalar_atomic(const Global&, Op, Type, void* value, Call);  // leaves the old value
void flush_scalar_cache(const Global* line, Call);               // with no line, all of it

// Registers

// One bit for each byte of a register.
struct Bits {
    uint64_t words[4];
};

struct Origin {
    uint64_t loads = 0;   // the recent loads that these lanes derive from, while it is open how much of them is used
    uint64_t after = 0;   // all the recent loads that they derive from
    uint64_t makers = 0;  // the instructions that made it, for the cost model
    uint32_t newest = 0;  // the number of the last of those loads
};

// It stays with a variable when another is assigned to it.
struct Declaration {
    Declaration() = default;
    Declaration(const Declaration&) = default;
    Declaration& operator=(const Declaration&) { return *this; }
    int line = 0;
};

struct Register {
    Register();  // zeros, all undefined

    alignas(64) uint8_t bytes[kVector];
    Bits undefined;
    Origin origin;
    Declaration declared;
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
    uint64_t name = 0;  // of the register that they came from
};

struct Fence {
    bool stores_before_loads, loads_before_stores, stores_before_stores;
};

enum class Spread : uint8_t { Dense, Unaligned, Element, Block, ElementToBlock, Unpack, Unpack4, Upsample };
enum class Gathering : uint8_t { Dense, First, Pack, Pack4 };

bool enter_vector_function(Call);  // false if it is not to run
void leave_vector_function() noexcept;
void memory_barrier(Fence, Call);

// For the cost model.
void begin_turn(int unrolled);
void end_loop();
void fold_into_next();  // the chip has one instruction for the last and the next

// The build wraps the condition of each loop in a vector function in this.
constexpr bool loop_test(bool goes_on, int unrolled) {
    if (__builtin_is_constant_evaluated()) return goes_on;
    if (!goes_on) end_loop();
    if (goes_on && unrolled > 1) begin_turn(unrolled);
    return goes_on;
}

void copy_tiling(int64_t bytes);  // for the cost model

// The build begins each block of a device function with this. `block` numbers them.
void count_scalar_work(int block, int operations, int branches, int divisions);
constexpr void scalar_work(int block, int operations, int branches, int divisions) {
    if (!__builtin_is_constant_evaluated()) count_scalar_work(block, operations, branches, divisions);
}

// These run for each 256 bytes, so they take the call by reference: its copy would stall on the stores that made it.
void load(Register&, const void*, Spread, int size, const Call&);
void load_pair(Register& even, Register& odd, const void*, int size, const Call&);
void load_blocks(Register&, const void*, int64_t stride, const Mask&, int size, const Call&);
void load_unaligned(Register&, const void*, Remainder&, int64_t stride, int size, const Call&);
void load_mask(Mask&, const void*, int bytes, const Call&);
// The index has lanes of `size`, and 8-bit elements take the low half of a 16-bit lane.
void gather(Register&, const void*, const Register& index, const Mask&, int size, int element, const Call&);
void store(void*, const Register&, const Mask&, Gathering, int size, const Call&);
void store_pair(void*, const Register& even, const Register& odd, int size, const Call&);
void store_blocks(void*, const Register&, int64_t stride, const Mask&, int size, const Call&);
void store_mask(void*, const Mask&, int bytes, const Call&);
void scatter(void*, const Register&, const Register& index, const Mask&, int size, int element, const Call&);
void store_unaligned(void*, const Register&, Remainder&, int64_t bytes, const Call&);
void store_remainder(Remainder&, const Call&);

// An absent operand is the scalar, and an absent mask is all lanes.
void compute(const Operation&, Register&, const Register* a, const Register* b, uint64_t scalar, const Mask*,
             const Call&);
void cast(const Conversion&, Register&, const Register&, const Mask&, const Call&);
void compare(Relation, Type, Mask&, const Register& a, const Register* b, uint64_t scalar, const Mask&, const Call&);
void select(Register&, const Register& a, const Register& b, const Mask&, int size, const Call&);
void reduce(Op, Type, int group, Register&, const Register&, const Mask&, const Call&);
void arange(Type, Register&, uint64_t start, bool decreasing, const Call&);
void broadcast(Register&, const Register&, bool highest, const Mask&, int size, bool merging, const Call&);
void interleave(Register& low, Register& high, const Register& a, const Register& b, int size, bool undo, const Call&);
void pack_lanes(Register&, const Register&, int size, bool highest, const Call&);
void unpack_lanes(Register&, const Register&, Type from, Type to, bool highest, const Call&);
void permute(Register&, const Register&, const Register& index, int size, const Call&);
void squeeze(Register&, const Register&, const Mask&, int size, bool counted, const Call&);
// Adds to lane i the number of bytes that equal first + i or, if `cumulative`, are no larger.
void histogram(Register&, const Register&, const Mask&, int first, bool cumulative, const Call&);
void interleave(Mask& low, Mask& high, const Mask& a, const Mask& b, int size, bool undo, const Call&);
void pack_mask(Mask&, const Mask&, bool highest, bool undo, const Call&);
Mask make_mask(int size, uint32_t lanes, int step, const Call&);
void mask_logic(Op, Mask&, const Mask& a, const Mask& b, const Mask& governing, const Call&);
void mask_select(Mask&, const Mask& a, const Mask& b, const Mask& choice, const Call&);

}  // namespace bn3dlab::emu
#pragma GCC visibility pop
