// The host's side: sessions, launches, GM allocations and streams, and the entry points for Python.

#include <fenv.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "streams.h"

namespace bn3dlab::emu {

namespace {

// A session of run() belongs to its thread, so threads and forked children share nothing and need no lock.
thread_local std::vector<Session*> sessions;

// A stand-alone program has one session for all its threads. It is never freed: static destructors call aclrtFree.
struct Program : Session {
    Streams streams;                    // run() has none: its caller cannot wait for one
    std::map<int64_t, int64_t> pinned;  // the ends of what aclrtMallocHost gave, by their starts
};
Program* program = nullptr;
pthread_mutex_t program_lock = PTHREAD_MUTEX_INITIALIZER;

struct Current {
    Current() : session(sessions.empty() ? program : sessions.back()), shared(sessions.empty() ? program : nullptr) {
        if (shared) pthread_mutex_lock(&program_lock);
    }
    Current(const Current&) = delete;
    ~Current() {
        if (shared) pthread_mutex_unlock(&program_lock);
    }

    Session* const session;
    Program* const shared;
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

bool host_access(const Current& current, const void* address, size_t bytes, bool write, const Stream* stream,
                 Call call) {
    if (!current.session || !bytes) return true;
    Report& report = current.session->report;
    const int64_t from = address_of(address), to = from + int64_t(bytes);
    Allocation* owner = current.session->memory.holding(from);
    if (!owner) {
        report.find("out-of-bounds", call, "is given a device address outside every GM allocation");
        return false;
    }
    if (bytes > uint64_t(owner->end - from)) {
        report.find("out-of-bounds", call, "touches %zu bytes from byte %lld of %s, which has %lld", bytes,
                    whole(from - owner->begin), owner->name.c_str(), whole(owner->end - owner->begin));
        return false;
    }
    if (current.shared) program->streams.access(report, *owner, {from, to}, write, stream, call);
    if (write) owner->write(from, to);
    if (!write && owner->poisoned) warn_of_unwritten(*owner, from, to, call, report);
    return true;
}

bool is_pinned(const void* address) {
    auto next = program->pinned.upper_bound(address_of(address));
    return next != program->pinned.begin() && address_of(address) < (--next)->second;
}

}  // namespace

double constant(const char* row, const char* name, bool required) {
    const char* found = strstr(row, text(" %s=", name).c_str());
    if (!found && required) abort();  // the table and the runtime ship together
    // Python writes digits and an exponent with no decimal point, so the locale does not matter.
    return found ? strtod(found + strlen(name) + 2, nullptr) : 0;
}

Chip::Chip(const char* words) : row(words) {
    const char* names[kUnits] = {"simple",  "add",    "multiply", "cast", "exponential", "divide", "divide", "shuffle",
                                 "extreme", "reduce", "simple",   "load", "store",       "load",   "store"};
    for (int unit = 0; unit < kUnits; ++unit) {
        const auto column = [&](int index) {
            return constant(row, text("%s.%d", names[unit], index).c_str(), registers);
        };
        units[unit] = {column(0), column(1), column(2)};
    }
}

double chip_constant(const Build& build, const char* name) { return constant(build.chip, name); }

void launch(const Build& build, Call call, const Grid& grid, void (*kernel)(void*), void* arguments) {
    if (running) running->stop("api-limit", call, "is launched from inside a kernel");
    const DefaultArithmetic arithmetic;
    const Current current;
    Session unchecked;
    unchecked.checked = false;
    Session& session = current.session ? *current.session : unchecked;
    if (grid.blocks < 1 || grid.blocks > 65535)
        return session.report.find("api-limit", call, "is launched on %lld blocks, outside 1 to 65535",
                                   whole(grid.blocks));
    run_launch(session, build, call, grid.blocks, grid.harness, kernel, arguments);
    if (!current.shared) return;
    const Stream* stream = grid.harness ? nullptr : &grid.stream;  // the harness waits for its kernel
    for (auto& entry : session.memory.by_end()) {
        Allocation& owner = entry.second;
        program->streams.access(session.report, owner, owner.launch_writes, true, stream, call);
        program->streams.access(session.report, owner, owner.launch_reads, false, stream, call);
        owner.launch_reads = owner.launch_writes = {};
    }
}

void set_tiling_key(uint64_t key) {
    if (const Current current; current.session) current.session->tiling_key = key;
}

void* allocate_global(size_t bytes, bool zeroed, Call call) {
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
        Allocation& made = current.session->memory.add("the allocation from " + describe(call), address_of(begin),
                                                       address_of(begin + bytes), zeroed);
        // A huge allocation stays unmapped until it is used.
        made.poisoned = !zeroed && current.session->values && bytes <= size_t{1} << 28;
        if (made.poisoned) poison(begin, 0, int64_t(bytes));
    }
    return begin;
}

bool free_global(void* address) {
    if (!address) return false;
    if (const Current current; current.session) {
        const Allocation* found = current.session->memory.holding(address_of(address));
        if (!found || found->begin != address_of(address)) return false;
        if (current.shared) program->streams.forget(found->begin);
        current.session->memory.remove(found->end);
    }
    uint8_t* begin = static_cast<uint8_t*>(address);
    const size_t gap = gap_for(reinterpret_cast<Mapping*>(begin - sysconf(_SC_PAGESIZE))->bytes);
    return !munmap(begin - gap, 3 * gap);
}

void* allocate_pinned(size_t bytes) {
    void* address = malloc(bytes);
    if (const Current current; current.shared && address)
        program->pinned[address_of(address)] = address_of(address) + int64_t(bytes);
    return address;
}

void free_pinned(void* address) {
    if (const Current current; current.shared) {
        program->streams.abandon(program->report, address, program->pinned[address_of(address)] - address_of(address));
        program->pinned.erase(address_of(address));
    }
    free(address);
}

bool host_copy(void* target, bool to_device, const void* source, bool from_device, size_t bytes, const Stream* stream,
               Call call) {
    const Current current;
    if ((from_device && !host_access(current, source, bytes, false, stream, call)) ||
        (to_device && !host_access(current, target, bytes, true, stream, call))) {
        return false;
    }
    if (stream && current.shared) {
        if (!from_device) program->streams.deliver_to(*stream, source, bytes);
        if (!to_device && is_pinned(target)) {
            program->streams.deliver_later(*stream, target, source, bytes, call);
            return true;
        }
        // A copy to or from pageable memory is complete when it returns, and so is all before it on its stream.
        if (!to_device || (!from_device && !is_pinned(source))) program->streams.synchronise(stream);
    }
    memmove(target, source, bytes);
    return true;
}

bool host_fill(void* target, int value, size_t bytes, const Stream* stream, Call call) {
    const Current current;
    const bool pinned = current.shared && is_pinned(target);
    return (pinned || host_access(current, target, bytes, true, stream, call)) && memset(target, value, bytes);
}

void synchronise(const Stream* stream) {
    if (const Current current; current.shared) program->streams.synchronise(stream);
}

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT void bn3dlab_emulator_begin(const char* chip, bool values, bool timeline, bool surveys, uint64_t seed) {
    Session& session = *sessions.emplace_back(new Session);
    session.chip = chip;
    session.values = values;
    session.timeline = timeline;
    session.surveys = surveys;
    session.seed = seed;
}

EXPORT void bn3dlab_emulator_region(const char* name, int64_t address, int64_t bytes, bool initialised,
                                    bool holds_arguments, bool is_scratch) {
    if (bytes <= 0) return;
    Allocation& added = sessions.back()->memory.add(name, address, address + bytes, initialised);
    added.holds_arguments = holds_arguments, added.is_scratch = is_scratch;
}

// The text lasts until this thread's next call.
EXPORT const char* bn3dlab_emulator_end() {
    thread_local std::string lines;
    Session& session = *sessions.back();
    if (session.surveys) report_gaps(session.report, session.memory, session.coverage);
    lines = std::move(session.report.lines);
    delete sessions.back();
    sessions.pop_back();
    return lines.c_str();
}

// `bn3dlab emulate` names the report's file, and the options, in the program's environment.
__attribute__((constructor)) static void open_program_session() {
    const char *path = getenv("BN3DLAB_EMULATOR_REPORT"), *options = getenv("BN3DLAB_EMULATOR_OPTIONS");
    if (!path || !options) return;
    setvbuf(stdout, nullptr, _IOLBF, 0);  // what the program prints must survive its crash
    program = new Program;
    program->values = constant(options, "values");
    program->timeline = constant(options, "timeline");
    if (const char* chip = getenv("BN3DLAB_EMULATOR_CHIP")) program->chip = chip;
    program->report.file = fopen(path, "a");
    atexit([] { program->streams.abandon(program->report, nullptr, INT64_MAX); });
}

}  // namespace bn3dlab::emu
