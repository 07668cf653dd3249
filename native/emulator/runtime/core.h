// The state of the core that is running. Its instructions leave it as records.
#pragma once
#include <optional>

#include "arithmetic.h"
#include "graph.h"
#include "memory.h"
#include "record.h"
#include "survey.h"

namespace bn3dlab::emu {

// One call of run() from Python, or one stand-alone program.
struct Session {
    std::string chip;     // empty: the one that the kernel was built for
    bool checked = true;  // false for a launch outside any session, whose pointers are unknown
    bool values = true, timeline = false;
    bool surveys = false;  // follows only the addresses in GM
    uint64_t seed = 0;
    std::optional<uint64_t> tiling_key;  // from the CPU test harness
    Allocations memory;
    Report report;
    Coverage coverage;  // of a survey
};

struct Token {
    Clock clock;
    uint32_t step;
};

struct Buffer {
    enum State { Idle, Held, Queued };
    int64_t begin, end;
    Call made;
    int queue = -1;
    State state = Idle;
    Call last{};                   // its last queue call
    std::optional<Token> token{};  // set by that call, for the next to wait on
    int event = -1;                // the kind of the event id that it holds until then
};

struct Queue {
    Pipe producer, consumer;
    int depth, first, count;
    int pool;
    int next = 0;
    std::vector<int> queued{};
    int last_taken = -1;  // by DeQue
};

// A part of UB that hands out buffers. The first is the TPipe's.
struct Pool {
    int64_t begin = 0, end = 0, next = 0;
    int64_t buffers = 0;
};

struct Flag {
    struct Set {
        Token token;
        Call call;
    };
    std::vector<Set> sets;
    std::optional<Call> early_wait;  // issued before its set
    uint32_t early_at = 0;
    std::optional<Call> last_wait;
};

struct Mutex {
    Pipe pipe = kPipes;          // that holds it, or held it last
    std::optional<Call> lock;    // while it is held
    std::optional<Token> token;  // of its last Unlock
    bool reserved = false;
};

// A register load. It counts as a read only as far as its lanes turn out to be used.
struct PendingLoad {
    int64_t at = 0, bytes = 0, inside = 0;  // `inside` stops at the end of the buffer
    int stretch = 0;                        // register bytes for each byte loaded; 0 if any lane needs all
    int used = -1;                          // register bytes; -1 while unknown
    int stale = kVector;                    // the first byte that this function has stored, with no barrier since
    int overtaken = kVector;                // the first byte that a later store may reach before it is loaded
    uint32_t stale_store = 0, overtaking_store = 0;
    uint64_t name = 0;  // of the register
    Call call{};
};

struct PastStore {
    int64_t at;
    Bits where;
    uint64_t name;
    Call call;
};

struct Range {
    int64_t from, to;
    Call call;
};

// Loads and stores are numbered from 1 over a core's life, so that the tables by block need no clearing.
struct VectorFunction {
    int depth = 0;
    Call call{};
    Graph graph;  // the part that is not scheduled yet
    VectorCost cost;
    PendingLoad loads[64];
    uint64_t fully_used = 0, stored_on = 0;  // bits for the loads; the second, if a store has waited for it
    uint32_t last_load = 0, last_store = 0;
    uint32_t waited_until[64] = {};  // of the older loads that had each place, the last that a store waited for
    uint32_t loads_before = 0, stores_before = 0;                // the function began
    uint32_t loads_fenced = 0, stores_fenced = 0;                // against later stores
    uint32_t loads_before_reload = 0, stores_before_reload = 0;  // the last barrier between stores and loads
    uint64_t name = 0;       // of the register that the current instruction loads or stores
    Origin origin;           // of what it stores
    Register spare, result;  // kept here, so that no instruction pays to clear them
    std::vector<PastStore> stores;
    std::vector<uint32_t> load_of_block, store_of_block;
    std::vector<Range> reads, writes;
    int64_t stored_from = INT64_MAX, stored_to = 0;  // around the set bits of Core::stored
};

// The registers that outlive a kernel, each with the call that last moved it from its default.
struct Modes {
    Operation atomic{Op::Move, Type::None};
    Call atomic_call{};
    bool counter = false;
    std::optional<Call> counter_call;
    bool mask_known = false;  // else it is whatever the last kernel left
    uint64_t mask[2] = {~0ull, ~0ull};
    CopyLoops loops[2];  // of stores and of loads
    Call loops_call[2] = {};
    int64_t control = kDefaultControl;
    std::optional<float> dequantise_scale;

    static constexpr int64_t kDefaultControl = int64_t{1} << 60;
};

// What each block starts afresh.
struct Block {
    int64_t index = 0;
    int32_t meetings = 0;  // its waits for other cores
    Modes modes;
    Locals locals;
    std::vector<Buffer> buffers;
    int64_t ub_end = 0, single_bytes = 0;  // how far its buffers have reached; and those of queues that have only one
    std::vector<Queue> queues;
    std::vector<Pool> pools = std::vector<Pool>(1);
    Flag flags[kPipes][kPipes][8];
    Mutex mutexes[28];  // the system keeps the last 4 of the hardware's 32
    uint8_t reserved_ids[kPipes][kPipes] = {};
    int queue_ids[kPipes * kPipes] = {};  // how many of each kind the queues hold
    Register accumulator;                 // ReduceSum's result

    bool read_undefined = false;                  // GetValue has returned the poison pattern
    std::optional<Call> overrun, unwritten_read;  // likely sources of undefined data
    std::string unwritten_name;
    mutable std::optional<Call> unwritten_float;  // the GetValue of one that no instruction has taken since
};

class Hazards;
struct Launch;
struct Threads;

struct Core {
    Core(Launch&, Hazards&);

    int64_t physical_bytes() const { return chip.ub_bytes + chip.ub_reserved_bytes; }

    // An instruction is begin(), its touches, its work or transfer, and emit().
    void begin(Pipe, const Call&, bool on_tensors = true);
    void touch(bool global, int64_t from, int64_t to, Use);
    // An overrun has a report of its own, so only the bytes in the buffer can race.
    void touch(const Local& local, int64_t from, int64_t to, Use use) {
        touch(false, from, std::min(to, local.end), use);
    }
    void emit();
    // Vector work cannot reach GM, so a survey only counts it.
    bool passes_over(Call call) {
        if (!surveys) return false;
        begin(kVectorPipe, call);
        emit();
        return true;
    }

    // With no call, these count to the last instruction.
    Token signal(Pipe, const Call& = {});
    void await(Pipe, const Token&, const Call& = {});
    uint32_t issued(Pipe) const;
    void order(Pipe from, Pipe to);  // a flag within an API call, whose cost is in that of the call

    // These concern only the time.
    void stall(Pipe from, Pipe to);
    void charge_queue(const Call&);
    void part_loops();
    void schedule_graph();

    // Each reports, and returns false, if its rule is broken.
    // An overrun that stays inside UB is reported and admitted. What is read past a buffer counts as never written.
    bool admits(const Local&, int64_t bytes, int alignment, Use, const Call&);
    bool aligned(int64_t at, int alignment, const Call& call) {
        return !(at & (alignment - 1)) || misaligned(at, alignment, call);
    }
    bool within(const char* what, int64_t value, int64_t low, int64_t high, const Call& call) {
        return (value >= low && value <= high) || outside(what, value, low, high, call);
    }

    void overrun(const Local&, int64_t bytes, Call);
    void overread(int64_t bytes, Call);  // so many past the buffer

    [[noreturn]] void stop(const char* kind, Call, const std::string& message);
    [[noreturn]] void abandon_block();  // where nothing can be thrown: its stack is dropped
    void needs_value();                 // which may be an index or a count, and for which a survey gives 0

    // Control bit 60 hands the choice to bit 48, or for a cast to an integer to bit 59. Clear means saturate.
    bool saturates() const { return !(block.modes.control >> 48 & 1); }
    Conversion in_mode(Conversion how) const {
        const int64_t control = block.modes.control;
        if (control >> 60 & 1) how.saturate = !(control >> (is_float(how.to) || is_minifloat(how.to) ? 48 : 59) & 1);
        how.keep_nan = control >> 50 & 1;
        return how;
    }

    // A scalar carries no undefined bit, but a NaN's payload survives arithmetic, and in part a change of type.
    bool is_undefined(uint64_t scalar, int size) const {
        if (!block.read_undefined || size == 1) return false;
        const uint32_t bits = scalar & (size == 2 ? 0x7fff : 0x7fffffff);
        const bool poisoned =
            size == 2 ? bits == kPoison || bits == 0x7fdb
                      : bits == kPoison * 0x10001u || bits == 0x7ffb0000 || bits == 0x7ffb6000 || bits == 0x7fff6000;
        if (poisoned) block.unwritten_float.reset();
        return poisoned;
    }

    Launch& launch;
    Hazards& hazards;
    Session& session;
    Report& report;
    const bool values, surveys;
    const int64_t blocks;
    const Chip& chip;
    Calls& calls;
    Record record;
    Ub ub;
    Bitmap stored;               // by the running vector function, since its last barrier
    std::vector<int32_t> reach;  // for each block of UB, the end of its buffer once GetPhyAddr has exposed it
    std::vector<char> room;      // of host_room()
    VectorFunction function;
    Threads* threads = nullptr;  // while a SIMT function runs
    Block block;

private:
    bool outside(const char* what, int64_t value, int64_t low, int64_t high, const Call&);
    bool misaligned(int64_t at, int alignment, const Call&);
};

inline thread_local Core* running = nullptr;

[[noreturn]] void outside_a_kernel();

inline Core& core() {
    Core* const found = running;
    if (!found) outside_a_kernel();
    return *found;
}

inline int64_t whole_blocks(int64_t bytes) { return (bytes + kBlock - 1) / kBlock * kBlock; }

// Visits `count` evenly spaced runs, as one run if they abut.
template <class F>
inline void each_run(int64_t count, int64_t bytes, int64_t pitch, F visit) {
    if (pitch == bytes || pitch == 0) return visit(0, pitch ? count * bytes : bytes);
    for (int64_t run = 0; run < count; ++run) visit(run * pitch, bytes);
}

// After a refused instruction, so that one fault gives one finding.
inline void assume_defined(Core& c, const Local& local) {
    if (c.values && local.at >= local.begin) c.ub.define(local.at, local.end);
}

inline const Register& operand(const Core& c, const Register* given, Register& spare, uint64_t scalar, int size) {
    if (given) return *given;
    splat(spare, scalar, size);
    if (c.is_undefined(scalar, size)) spare.undefined = kAll;
    return spare;
}

// The rates are those of the vendor's tables, and the steps of the exact modes are counted in its headers.
HOT Demand unit_of(const Operation& operation, bool registers) {
    const Op op = operation.op;
    const bool integer = !is_float(operation.type);
    if (op < Op::Div) {
        const bool adds = op == Op::Add || op == Op::Sub, multiplies = op == Op::Mul || op >= Op::LeakyRelu;
        const bool halved = registers ? integer && (adds || multiplies) : op == Op::MulAddDst;
        return {adds ? kAdd : multiplies ? kMultiply : kSimple, 1 + halved};
    }
    if (!registers && (op == Op::Rsqrt || op == Op::Reciprocal)) return kSimple;
    if (integer) return kIntegerDivide;
    const int exact = op == Op::Div                          ? (!operation.subnormals ? 43
                                                                : operation.rounded   ? 137
                                                                                      : 95)
                      : operation.rounded && op <= Op::Rsqrt ? 25
                                                             : 6;
    return {op >= Op::Exp ? kExponential : kDivide, 4 / size_of(operation.type), operation.exact ? exact : 1};
}

void run_launch(Session&, const Build&, Call, int64_t blocks, bool harness, void (*kernel)(void*), void* arguments);
Doubt access_in_thread(void* address, void* value, int bytes, bool write, Call);  // GetValue or SetValue, in SIMT
// Each of these checks what the block leaves for the next kernel.
void check_block_end(Core&);
void check_modes_restored(Core&);
void check_floats_taken(Core&);

}  // namespace bn3dlab::emu
