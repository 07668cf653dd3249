// The state of the core that is running, and the one place where instructions reach the checker and the cost model.
#pragma once
#include <deque>
#include <optional>

#include "cost.h"
#include "hazards.h"

namespace bn3dlab::emu {

// One call of run() from Python, or one stand-alone program.
struct Session {
    std::string chip;     // empty: the one that the kernel was built for
    bool checked = true;  // false for a launch outside any session, whose pointers are unknown
    bool values = true, timeline = false;
    uint64_t seed = 0;
    Allocations memory;
    Report report;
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
};

struct Queue {
    Pipe producer, consumer;
    int depth, first, count;
    int next = 0;
    std::deque<int> queued{};
};

struct Flag {
    std::deque<std::pair<Token, Call>> sets;
    std::optional<Call> early_wait;  // issued before its set
    uint32_t early_at = 0;
    Call last_wait{};
    uint32_t last_wait_number = 0;
};

// A register load. It counts as a read only as far as its lanes turn out to be used.
struct PendingLoad {
    int64_t at = 0, bytes = 0, inside = 0;  // `inside` stops at the end of the buffer
    int stretch = 0;                        // register bytes for each byte loaded; 0 if any lane needs all
    int used = -1;                          // register bytes; -1 while unknown
    int stale = kVector;                    // the first byte that this function has stored, with no barrier since
    Call call{};
};

struct Range {
    int64_t from, to;
    Call call;
};

struct VectorFunction {
    int depth = 0;
    Call call{};
    VectorWork work;
    PendingLoad loads[64];
    uint64_t load_count = 0, fully_used = 0;
    std::vector<Range> reads, writes;
    int64_t stored_from = INT64_MAX, stored_to = 0;  // around the set bits of Core::stored
};

// What each block starts afresh.
struct Block {
    int64_t index = 0;
    int64_t control = int64_t{1} << 60;
    Operation atomic{Op::Move, Type::None};
    std::vector<Buffer> buffers;
    std::vector<Queue> queues;
    int64_t allocated = 0, pipe_buffers = 0;
    Flag flags[kPipes][kPipes][8];
    uint8_t reserved_ids[kPipes][kPipes] = {};
    VectorFunction function;
    bool read_undefined = false;                  // GetValue has returned the poison pattern
    std::optional<Call> overrun, unwritten_read;  // likely sources of undefined data
    std::string unwritten_name;
};

struct Core {
    Core(Session& owner, const Build& build, int64_t count)
        : session(owner),
          report(owner.report),
          values(owner.values),
          blocks(count),
          chip(owner.chip.empty() ? build.chip : owner.chip.c_str()),
          hazards(report, calls, owner.memory, build.auto_sync, chip.vector_in_order),
          cost(chip, count) {}

    int64_t physical_bytes() const { return chip.ub_bytes + chip.ub_reserved_bytes; }

    Instruction issue(Pipe pipe, Call call, bool on_tensors = true) {
        return hazards.issue(pipe, calls.number(call), on_tensors);
    }
    Token signal(Pipe pipe) { return {hazards.signal(pipe), cost.signal(pipe)}; }

    uint32_t await(Pipe pipe, const Token& token) {
        cost.await(pipe, token.step);
        return hazards.await(pipe, token.clock);
    }

    // Call before the instruction's own cost is recorded, so that what auto-sync adds comes first.
    void access(const Instruction& now, bool global, int64_t from, int64_t to, Use use) {
        if (!session.checked) return;
        const unsigned synced = hazards.access(now, global, from, to, use);
        for (int pipe = 0; pipe < kPipes; ++pipe) {
            if (synced >> pipe & 1) cost.await(now.pipe, cost.signal(Pipe(pipe)));
        }
    }

    [[noreturn]] void stop(const char* kind, Call call, const std::string& message) {
        report.find(kind, call, message);
        throw Stop{};
    }

    // Reports, and returns false, if `bytes` from this place leave its buffer or are not aligned.
    bool admits(const Local& local, int64_t bytes, int alignment, Call call) {
        if (local.buffer < 0 || local.buffer >= int(block.buffers.size())) {
            report.find("out-of-bounds", call,
                        "uses a tensor that has no buffer: InitBuffer was not called, or its TPipe is gone");
        } else if (local.at < local.begin || bytes > local.end - local.at) {
            report.find("out-of-bounds", call,
                        text("touches bytes %lld to %lld of the %lld-byte UB buffer from %s",
                             whole(local.at - local.begin), whole(local.at - local.begin + bytes),
                             whole(local.end - local.begin), describe(block.buffers[local.buffer].made).c_str()));
        } else {
            return aligned(local.at, alignment, call);
        }
        return false;
    }

    bool aligned(int64_t at, int alignment, Call call) {
        if (at % alignment == 0) return true;
        report.find("misaligned", call,
                    text("uses UB address %lld, which is not a multiple of %d bytes", whole(at), alignment));
        return false;
    }

    bool within(const char* what, int64_t value, int64_t low, int64_t high, Call call) {
        if (value >= low && value <= high) return true;
        report.find("api-limit", call,
                    text("has %s %lld, outside %lld to %lld", what, whole(value), whole(low), whole(high)));
        return false;
    }

    // Control bit 60 hands the choice to bit 48, which is clear for saturation.
    bool saturates(bool by_trait) const { return block.control >> 60 & 1 ? saturates() : by_trait; }
    bool saturates() const { return !(block.control >> 48 & 1); }

    // A scalar carries no undefined bit, but a NaN's payload survives arithmetic.
    bool is_undefined(uint32_t scalar, int size) const {
        if (!block.read_undefined || size == 1) return false;
        return size == 2 ? (scalar & 0x7fff) == kPoison : (scalar & 0x7fffffff) == kPoison * 0x10001u;
    }

    Session& session;
    Report& report;
    const bool values;
    const int64_t blocks;
    const Chip chip;
    Calls calls;
    Hazards hazards;
    CostModel cost;
    Ub ub;
    Bitmap stored;               // by the running vector function, since its last barrier
    std::vector<int32_t> reach;  // for each block of UB, the end of its buffer once GetPhyAddr has exposed it
    Block block;
};

inline thread_local Core* running = nullptr;

inline Core& core() {
    if (!running) {
        fputs("An AscendC call was made outside a kernel. Launch the kernel with <<<blocks, 0, stream>>>.\n", stderr);
        abort();
    }
    return *running;
}

}  // namespace bn3dlab::emu
