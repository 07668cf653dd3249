// Runs the blocks of a launch, each until it ends or waits for other cores, and pairs their cross-core flags.
#include "cores.h"

namespace bn3dlab::emu {

Fiber::Fiber(Launch& launch)
    : hazards(launch.session.report, launch.calls, launch.session.memory, launch.sharing, launch.build.auto_sync,
              launch.chip.vector_in_order),
      core(launch, hazards),
      stack(mmap(nullptr, kStack + kNear, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (stack == MAP_FAILED || mprotect(stack, kGuard, PROT_NONE)) {
        perror("The emulator has no memory for a core's stack");
        abort();
    }
}

static void run_block() {
    Core& c = core();
    Launch& launch = c.launch;
    try {
        launch.kernel(launch.arguments);
        check_block_end(c);
        ++launch.survey.finished;
        for (const auto& [flag, counts] : launch.current->flags) {
            if (counts.sets <= counts.waits) continue;
            c.report.find(
                "flag", counts.last_set,
                "sets cross-core flag %d, which no wait on core %lld consumes. It stays set for the next kernel",
                flag.id, whole(c.block.index));
        }
    } catch (const Stop&) {
        launch.stopped = true;  // the finding is made, and the other blocks still run
    }
    c.hazards.finish_block();
    launch.cost.take_ub(c.block.ub_end, c.block.single_bytes);
    launch.cost.finish_block(c.block.index);
}

// On x86 an integer division by zero is a signal, which would end the caller's process. The block's stack is dropped.
void on_division_by_zero(int number) {
    if (!running) {
        signal(number, SIG_DFL);
        return;
    }
    Core& c = *running;
    c.report.find("api-limit", c.launch.call, "has a block that divides an integer by zero: block %lld",
                  whole(c.block.index));
    c.abandon_block();
}

void Core::abandon_block() {
    if (threads) leave_threads(*this);
    if (function.depth) {
        function.depth = 1;
        leave_vector_function();
    }
    launch.stopped = true;
    hazards.finish_block();
    launch.cost.finish_block(block.index);
    setcontext(&launch.scheduler);
    abort();
}

void Core::needs_value() { launch.survey.steered = true; }

static void resume(Launch& launch, Fiber& fiber) {
    launch.current = &fiber;
    running = &fiber.core;
    simt::blockIdx = {uint32_t(fiber.core.block.index), 0, 0};
    simt::gridDim = uint32_t(launch.blocks);
    swapcontext(&launch.scheduler, &fiber.context);
    running = nullptr;
}

static void start(Launch& launch, Fiber& fiber, int64_t index) {
    Core& c = fiber.core;
    c.block = {};
    c.block.index = index;
    c.block.modes.control |= int64_t{launch.build.inf_nan} << 48;
    c.block.locals.harness = launch.harness;
    c.record.core = int32_t(index);
    if (c.values || !c.ub.bytes) c.ub.reset(c.physical_bytes());
    c.reach.assign(c.physical_bytes() / kBlock, 0);
    fiber.hazards.start_block(index);
    fiber.flags.clear();
    getcontext(&fiber.context);
    fiber.context.uc_stack.ss_sp = fiber.stack;
    fiber.context.uc_stack.ss_size = Fiber::kStack;
    fiber.context.uc_link = &launch.scheduler;
    makecontext(&fiber.context, run_block, 0);
    resume(launch, fiber);
}

// Cores have no order. It shows only in the rounding of atomic adds, so a seed other than 0 shuffles it.
static std::vector<int64_t> block_order(int64_t blocks, uint64_t seed) {
    std::vector<int64_t> order(blocks);
    for (int64_t block = 0; block < blocks; ++block) order[block] = block;
    for (uint64_t state = seed; seed && blocks > 1; --blocks) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        std::swap(order[blocks - 1], order[(state >> 33) % blocks]);
    }
    return order;
}

// A block that ends without waiting leaves its fiber to the next, so most launches need only one.
void run_blocks(Launch& launch) {
    std::list<Fiber> fibers;
    std::vector<int64_t> order = block_order(launch.blocks, launch.session.seed);
    // A survey may not get through them all, and the last block has the largest offsets.
    if (launch.session.surveys) std::rotate(order.begin(), order.end() - 1, order.end());
    for (const int64_t index : order) {
        if (fibers.empty() || fibers.back().awaited) fibers.emplace_back(launch);
        start(launch, fibers.back(), index);
    }
    for (bool moved = true; moved;) {
        moved = false;
        for (Fiber& fiber : fibers) {
            if (!fiber.awaited || fiber.awaited->missing) continue;
            resume(launch, fiber);
            moved = true;
        }
    }
    const bool explained = launch.stopped;
    for (Fiber& fiber : fibers) {
        launch.stopped = explained;
        if (fiber.awaited) resume(launch, fiber);  // it finds its rendezvous incomplete, and stops
    }
}

static Rendezvous& rendezvous_at(Launch& launch, const CrossFlag& flag, size_t round) {
    const Rendezvous fresh{flag.group.count, uint32_t(launch.rendezvous.size())};
    return launch.rendezvous.try_emplace({flag, round}, fresh).first->second;
}

static bool is_member(const Core& c, Group group) {
    return c.block.index >= group.first && c.block.index < group.first + group.count;
}

static void arrive(Core& c, const CrossFlag& flag, Pipe pipe, bool drained, Call call) {
    Launch& launch = c.launch;
    if (c.blocks > c.chip.cores) {
        c.stop("flag", call,
               text("would wait forever: the launch has %lld blocks, and only %lld run at one time", whole(c.blocks),
                    whole(c.chip.cores)));
    }
    Clock clock = c.hazards.signal(pipe);
    clock[kScalarPipe] = c.issued(kScalarPipe);  // S issues the set, and runs in order
    c.hazards.publish(clock);
    if (drained) c.hazards.forget();
    if (!is_member(c, flag.group)) return;
    Fiber::Counts& counts = launch.current->flags[flag];
    Rendezvous& rendezvous = rendezvous_at(launch, flag, counts.sets++);
    counts.last_set = call;
    if (counts.sets > counts.waits + 15)
        c.report.find("flag", call, "sets cross-core flag %d a 16th time with no wait, and its counter has 4 bits",
                      flag.id);
    if (!rendezvous.global_clock) rendezvous.global_clock = launch.sharing.add_global_clock();
    launch.sharing.extend(rendezvous.global_clock, c.block.index, clock);
    rendezvous.present |= uint64_t{1} << c.block.index;
    rendezvous.drained &= drained && !c.hazards.caches_lines();
    launch.cost.arrive(c.block.index, pipe, c.calls.number(call), rendezvous.number, flag.group.count);
    if (!--rendezvous.missing && rendezvous.drained && flag.group.count == c.blocks) launch.sharing.sweep();
}

static void depart(Core& c, const CrossFlag& flag, Pipe pipe, Call call) {
    Launch& launch = c.launch;
    Fiber& fiber = *launch.current;
    const Rendezvous& rendezvous = rendezvous_at(launch, flag, fiber.flags[flag].waits++);
    if (rendezvous.missing) {
        fiber.awaited = &rendezvous;
        swapcontext(&fiber.context, &launch.scheduler);
        fiber.awaited = nullptr;
    }
    if (rendezvous.missing) {
        if (launch.stopped) throw Stop{};
        int64_t absent = flag.group.first;
        while (absent < 63 && rendezvous.present >> absent & 1) ++absent;
        c.stop("flag", call,
               text("would wait forever on core %lld: %lld of %lld cores never arrive, the first being core %lld",
                    whole(c.block.index), whole(rendezvous.missing), whole(flag.group.count), whole(absent)));
    }
    ++c.block.meetings;
    Clock known = launch.sharing.known_of(rendezvous.global_clock, c.block.index);
    known.global_clock = rendezvous.global_clock;
    c.hazards.await(pipe, known);
    launch.cost.depart(c.block.index, pipe, c.calls.number(call), rendezvous.number);
}

void cross_core_set(Group group, int64_t id, Pipe pipe, Call call) {
    if (core().within("flagId", id, 0, 15, call)) arrive(core(), {group, int(id)}, pipe, false, call);
}

void cross_core_wait(int64_t id, Pipe pipe, Call call) {
    Core& c = core();
    if (!c.within("flagId", id, 0, 15, call)) return;
    for (const auto& [flag, counts] : c.launch.current->flags) {
        if (flag.id == id && counts.sets > counts.waits) return depart(c, flag, pipe, call);
    }
    c.stop("flag", call,
           text("would wait forever: core %lld has not set cross-core flag %d itself", whole(c.block.index), int(id)));
}

void sync_all(Group group, bool in_hardware, Call call) {
    const CrossFlag flag{group, in_hardware ? 14 : 16};  // the hardware's form takes one of the 16 ids
    barrier(kPipes, call);
    arrive(core(), flag, kScalarPipe, true, call);
    depart(core(), flag, kScalarPipe, call);
}

}  // namespace bn3dlab::emu
