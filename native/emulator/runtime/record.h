// What an instruction does, apart from its values. The checker and the cost model read nothing else of it.
#pragma once
#include <vector>

#include "chip.h"
#include "report.h"

namespace bn3dlab::emu {

// WriteBack: the scalar unit's cache rewrites these bytes with the values that it loaded.
enum class Use : uint8_t { Read, Write, Atomic, WriteBack };

struct Touch {
    int64_t from, to;
    uint16_t call;  // in a vector function, the load or the store
    Use use;
    bool global;
};

// What an instruction asks of the vector unit.
struct Demand {
    Demand(Unit kind = kSimple, int times = 1, int parts = 1) : unit(kind), weight(times), steps(parts) {}

    Unit unit;
    uint8_t weight;  // how many times its class's interval it takes
    uint8_t steps;   // above 1, the vendor's header builds it from so many instructions
};

// A register instruction, as a node of its function's dependency graph.
struct Node {
    uint64_t makers;  // as in Origin
    Unit unit;
    uint16_t bank;    // of a load's or a store's first block
    uint32_t weight;  // as in Demand; of a barrier, what it orders; of a turn, the unrolling
};
constexpr uint32_t kStoresBeforeLoads = 1, kLoadsBeforeStores = 2, kStoresBeforeStores = 4;

// A list of nodes. It stands in for std::vector, whose push_back() the compiler does not inline.
class Graph {
public:
    Node& add() {
        if (size_ == room_.size()) grow();
        return room_[size_++];
    }
    void clear() { size_ = 0; }
    size_t size() const { return size_; }
    Node& back() { return room_[size_ - 1]; }
    const Node& operator[](size_t index) const { return room_[index]; }

private:
    __attribute__((noinline)) void grow() { room_.resize(2 * size_ + 64); }

    std::vector<Node> room_;
    size_t size_ = 0;
};

// A longer function is scheduled in parts.
constexpr size_t kLongestGraph = 1 << 14;

// The blocks of UB that one operand of a tensor-level call walks.
struct Stride {
    int64_t first = 0, blocks = kVector / kBlock, block_stride = 1, repeat_stride = kVector / kBlock;
};

struct VectorCost {
    double cycles = 0;  // without the start-up
    double slots = 0;   // of arithmetic
    int64_t instructions = 0;

    void operator+=(const VectorCost& more) {
        cycles += more.cycles, slots += more.slots, instructions += more.instructions;
    }
};

// One vector function or tensor-level call.
struct VectorWork {
    enum Form : uint8_t {
        kLanewise,
        kComposite,  // `steps` instructions for each repeat
        kReduction,  // of a whole tensor, with registers
        kSequel,     // of a call that is already paid for
        kFunction,
        kThreads  // a SIMT function
    };
    Form form = kLanewise;
    Demand demand;
    int64_t repeats = 0;
    int loads = 1, steps = 1, known_sources = 0;
    bool known_target = false;
    Stride sources[2], target;
    VectorCost scheduled;  // of a vector function
};

// A copy's side in GM. Places count from the start of the allocation.
struct Transfer {
    int64_t allocation = 0, allocation_bytes = 0;
    int64_t first = 0, last = 0;  // where those runs start
    int64_t bytes = 0, runs = 0;
    int64_t moved = 0;      // with each run rounded up to sectors
    int64_t straddles = 0;  // runs that touch one more line than they need
    int64_t ragged = 0;     // of a store, the runs that begin or end within a block, even where they abut
    int64_t expanded = 0;   // the elements that NDDMA writes to UB
    bool bypass = false;
};

// What all the threads of a SIMT function have done.
struct ThreadWork {
    int64_t threads = 0, accesses = 0, atomics = 0, waits = 0, operations = 0;
    int64_t sectors = 0;  // of GM, for which their warps ask
};

// Their loads from one allocation, or their stores to it.
struct Traffic {
    Transfer transfer;
    bool write;
};

// A core has one, which each instruction fills afresh, so records take no memory once they are read.
struct Record {
    int32_t core = 0;
    Pipe pipe = kScalarPipe;
    uint16_t call = 0;
    bool on_tensors = true;  // the compiler's auto-sync follows tensor objects, and not raw pointers
    std::vector<Touch> touches;
    VectorWork work;    // on V
    Transfer transfer;  // on MTE2 and MTE3, and of a scalar's access to GM
    ThreadWork threads;
    std::vector<Traffic> traffic;
};

// For each pipe of a core, how many of its instructions are known to be complete.
struct Clock {
    uint32_t pipes[kPipes] = {};
    uint32_t global_clock = 0;  // numbers what is known of the other cores; 0 for nothing

    uint32_t& operator[](int pipe) { return pipes[pipe]; }
    uint32_t operator[](int pipe) const { return pipes[pipe]; }
};

}  // namespace bn3dlab::emu
