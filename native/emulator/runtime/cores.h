// The state of a launch: its cores, and where they wait for each other.
#pragma once
#ifdef __APPLE__
#define _XOPEN_SOURCE 700  // for ucontext.h
#endif
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <list>

#include "core.h"
#include "cost.h"
#include "hazards.h"
#include "simt.h"

namespace bn3dlab::emu {

// The n-th set of one flag by each core of a group. It is complete once all have arrived.
struct Rendezvous {
    int64_t missing;
    uint32_t number;            // for the cost model
    uint32_t global_clock = 0;  // what those that have arrived know
    uint64_t present = 0;       // a bit for each block
    bool drained = true;        // each came by SyncAll, with nothing in flight or in its cache
};

struct CrossFlag {
    Group group;
    int id;
    bool operator<(const CrossFlag& other) const { return key() < other.key(); }
    int64_t key() const { return group.first << 32 | group.count << 8 | id; }
};

// A core with a stack of its own, so that it can be left in the middle of a kernel.
struct Fiber {
    explicit Fiber(Launch&);
    Fiber(const Fiber&) = delete;
    ~Fiber() { munmap(stack, kStack + kNear); }

    struct Counts {
        size_t sets = 0, waits = 0;
        Call last_set{};
    };

    static constexpr size_t kStack = size_t{16} << 20, kGuard = size_t{1} << 16;
    static constexpr size_t kNear = size_t{1} << 20;  // so much is spare above the stack, so no tensor lies that near
    Hazards hazards;
    Core core;
    void* stack;
    ucontext_t context;
    const Rendezvous* awaited = nullptr;
    std::map<CrossFlag, Counts> flags;
};

struct Launch {
    Launch(Session& owner, const Build& built, int64_t count)
        : session(owner),
          build(built),
          blocks(count),
          chip(owner.chip.empty() ? built.chip : owner.chip.c_str()),
          sharing(owner.report, calls, owner.memory, std::min(count, chip.cores)),
          cost(chip, calls, count, owner.timeline),
          survey(owner.report, calls, owner.memory, owner.surveys ? count : 0) {}

    Session& session;
    const Build& build;
    const int64_t blocks;
    const Chip chip;
    Calls calls;
    Sharing sharing;
    CostModel cost;
    Survey survey;
    Threads threads;
    Call call{};
    bool harness = false;
    void (*kernel)(void*) = nullptr;
    void* arguments = nullptr;
    ucontext_t scheduler;
    Fiber* current = nullptr;
    std::map<std::pair<CrossFlag, size_t>, Rendezvous> rendezvous;
    bool stopped = false;  // a block ended at a finding, so others may wait for it in vain
};

void run_blocks(Launch&);
void on_division_by_zero(int number);

}  // namespace bn3dlab::emu
