// The emulator's runtime: sessions, launches and GM allocations, and the entry points for Python.
#include <fenv.h>
#include <sys/mman.h>
#include <unistd.h>

#include <memory>
#include <mutex>
#include <numeric>

#include "tensor_compute.h"

namespace bn3dlab::emu {

namespace {

// A session of run() belongs to its thread, so threads and forked children share nothing and need no lock.
thread_local std::vector<std::unique_ptr<Session>> sessions;

// A stand-alone program has one session for all its threads. It is never freed: static destructors call aclrtFree.
Session* program = nullptr;
std::mutex program_lock;

class Current {
public:
    Current() : session(sessions.empty() ? program : sessions.back().get()) {
        if (session && session == program) hold_ = std::unique_lock(program_lock);
    }
    Session* const session;

private:
    std::unique_lock<std::mutex> hold_;
};

// The caller may have flush-to-zero or another rounding mode set.
class DefaultArithmetic {
public:
    DefaultArithmetic() {
        fegetenv(&saved_);
        fesetenv(FE_DFL_ENV);
    }
    ~DefaultArithmetic() { fesetenv(&saved_); }

private:
    fenv_t saved_;
};

// Cores have no order. It shows only in the rounding of atomic adds, so a seed other than 0 shuffles it.
std::vector<int64_t> block_order(int64_t blocks, uint64_t seed) {
    std::vector<int64_t> order(blocks);
    std::iota(order.begin(), order.end(), 0);
    for (uint64_t state = seed; seed && blocks > 1; --blocks) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        std::swap(order[blocks - 1], order[(state >> 33) % blocks]);
    }
    return order;
}

void run_block(Core& c, int64_t index, void (*kernel)(void*), void* arguments) {
    c.block = {};
    c.block.index = index;
    if (c.values || !c.ub.bytes) c.ub.reset(c.physical_bytes());
    c.reach.assign(c.physical_bytes() / kBlock, 0);
    c.hazards.start_block(index);
    try {
        kernel(arguments);
        check_queues_drained(c);
        check_flags_settled(c);
    } catch (const Stop&) {
        // The finding is made, and the other blocks still run.
    }
    c.hazards.finish_block();
    c.cost.finish_block(index);
}

// An allocation has an unmapped gap as large as itself on each side, so that a stray pointer names no other.
size_t gap_for(size_t bytes) {
    constexpr size_t kStep = size_t{1} << 24;
    return (bytes / kStep + 1) * kStep;
}

// No finding: a correct program may copy back padding that no kernel wrote.
void warn_of_unwritten(const Allocation& owner, int64_t begin, int64_t end, Call call, Report& report) {
    owner.each_unwritten(begin, end, [&](int64_t from, int64_t to) {
        if (*reinterpret_cast<const uint8_t*>(to - 1) != poison_at(to - 1) || !report.is_new("warning", call.site))
            return;
        fprintf(stderr, "warning: %s reads bytes %lld to %lld of %s, which nothing wrote.\n", describe(call).c_str(),
                whole(from - owner.begin), whole(to - owner.begin), owner.name.c_str());
    });
}

struct Mapping {
    size_t bytes;
};

}  // namespace

void launch(const Build& build, Call call, int64_t blocks, void (*kernel)(void*), void* arguments) {
    if (running) running->stop("api-limit", call, "is launched from inside a kernel");
    const DefaultArithmetic arithmetic;
    const Current current;
    Session unchecked;
    unchecked.checked = false;
    Session& session = current.session ? *current.session : unchecked;
    if (blocks < 1 || blocks > 65535) {
        return session.report.find("api-limit", call,
                                   text("is launched on %lld blocks, outside 1 to 65535", whole(blocks)));
    }
    const auto c = std::make_unique<Core>(session, build, blocks);
    c->stored.reset(c->physical_bytes(), false);
    running = c.get();
    for (const int64_t index : block_order(blocks, session.seed)) run_block(*c, index, kernel, arguments);
    running = nullptr;
    if (!session.checked) return;
    c->hazards.finish_launch();
    session.report.write(c->cost.finish(call, c->calls, session.timeline));
}

int64_t block_index() { return core().block.index; }
int64_t block_count() { return core().blocks; }
int64_t& control_register() { return core().block.control; }
double chip_constant(const Build& build, const char* name) { return constant(build.chip, name); }

void* allocate_global(size_t bytes, Site site) {
    if (bytes > size_t{1} << 44) return nullptr;
    // One page before the allocation holds its size, for free_global().
    const size_t gap = gap_for(bytes), page = size_t(sysconf(_SC_PAGESIZE));
    void* mapped = mmap(nullptr, 3 * gap, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) return nullptr;
    uint8_t* begin = static_cast<uint8_t*>(mapped) + gap;
    if (mprotect(begin - page, page + bytes, PROT_READ | PROT_WRITE)) {
        munmap(mapped, 3 * gap);
        return nullptr;
    }
    reinterpret_cast<Mapping*>(begin - page)->bytes = bytes;
    if (const Current current; current.session) {
        Allocation& made = current.session->memory.add("the allocation from " + describe({"aclrtMalloc", site}),
                                                       address_of(begin), address_of(begin + bytes), false);
        // A huge allocation stays unmapped until it is used.
        made.poisoned = current.session->values && bytes <= size_t{1} << 28;
        if (made.poisoned) std::fill_n(reinterpret_cast<uint16_t*>(begin), (bytes + 1) / 2, kPoison);
    }
    return begin;
}

bool free_global(void* address) {
    if (!address) return false;
    if (const Current current; current.session) {
        const Allocation* found = current.session->memory.holding(address_of(address));
        if (!found || found->begin != address_of(address)) return false;
        current.session->memory.remove(found->end);
    }
    uint8_t* begin = static_cast<uint8_t*>(address);
    const size_t gap = gap_for(reinterpret_cast<Mapping*>(begin - sysconf(_SC_PAGESIZE))->bytes);
    return !munmap(begin - gap, 3 * gap);
}

bool host_access(const void* address, size_t bytes, bool write, Call call) {
    const Current current;
    if (!current.session || !bytes) return true;
    const int64_t from = address_of(address);
    Allocation* owner = current.session->memory.holding(from);
    if (!owner || bytes > uint64_t(owner->end - from)) {
        current.session->report.find(
            "out-of-bounds", call,
            owner ? text("touches %zu bytes from byte %lld of %s, which has %lld", bytes, whole(from - owner->begin),
                         owner->name.c_str(), whole(owner->end - owner->begin))
                  : "is given a device address outside every GM allocation");
        return false;
    }
    if (write)
        owner->write(from, from + int64_t(bytes));
    else if (owner->poisoned)
        warn_of_unwritten(*owner, from, from + int64_t(bytes), call, current.session->report);
    return true;
}

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT void bn3dlab_emulator_begin(const char* chip, bool values, bool timeline, uint64_t seed) {
    Session& session = *sessions.emplace_back(std::make_unique<Session>());
    session.chip = chip;
    session.values = values;
    session.timeline = timeline;
    session.seed = seed;
}

EXPORT void bn3dlab_emulator_region(const char* name, int64_t address, int64_t bytes, bool initialised) {
    if (bytes > 0) sessions.back()->memory.add(name, address, address + bytes, initialised);
}

// The text lasts until this thread's next call.
EXPORT const char* bn3dlab_emulator_end() {
    thread_local std::string lines;
    lines = std::move(sessions.back()->report.lines);
    sessions.pop_back();
    return lines.c_str();
}

// `bn3dlab emulate` names the report's file, and the options, in the program's environment.
__attribute__((constructor)) static void open_program_session() {
    const char *path = getenv("BN3DLAB_EMULATOR_REPORT"), *options = getenv("BN3DLAB_EMULATOR_OPTIONS");
    if (!path || !options) return;
    setvbuf(stdout, nullptr, _IOLBF, 0);  // what the program prints must survive its crash
    program = new Session;
    program->values = constant(options, "values");
    program->timeline = constant(options, "timeline");
    program->report.file = fopen(path, "a");
}

}  // namespace bn3dlab::emu
