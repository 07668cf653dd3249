// Checks accesses through raw pointers. A kernel that may use one is built with -fsanitize=thread and none of its
// runtime, so each of its loads and stores calls one of these hooks first.
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

#include <set>

#include "cores.h"
#include "global_access.h"

namespace bn3dlab::emu {

Site site_of(const void* code) {
    thread_local std::map<const void*, Site> known;
    Site& site = known[code];
    if (Dl_info library; !site.file && dladdr(code, &library)) {
        const std::string path = library.dli_fname;
        if (path.rfind(".so") != path.size() - 3) return site = {"the program", 0};
        const std::string in_cache = path.substr(path.rfind('/', path.rfind('/') - 1) + 1);
        site = {strdup((kCodeMark + in_cache).c_str()), int(address_of(code) - 1 - address_of(library.dli_fbase))};
    }
    return site;
}

namespace {

bool lies_in(int64_t at, const void* begin, size_t bytes) { return uint64_t(at - address_of(begin)) < bytes; }

// Whether it is a variable or a constant, which a card would keep in the core's own memory.
bool is_variable(const Core& c, int64_t at) {
    if (lies_in(at, c.launch.current->stack, Fiber::kStack) || lies_in(at, &c, sizeof c)) return true;
    for (const simt::dim3* built_in : {&simt::threadIdx, &simt::blockDim, &simt::blockIdx, &simt::gridDim}) {
        if (lies_in(at, built_in, sizeof *built_in)) return true;
    }
    if (lies_in(at, c.room.data(), c.room.size())) return true;
    if (lies_in(at, &c.launch, Fiber::kNear)) return true;  // the arguments, on the launcher's stack
    thread_local std::set<int64_t> pages;                   // of libraries
    if (pages.count(at >> 12)) return true;
    Dl_info library;
    return dladdr(reinterpret_cast<void*>(at), &library) && pages.insert(at >> 12).second;
}

// The access cannot be skipped, and would damage the host's memory. So the block ends here.
void stop_stray(Core& c, int64_t at, int64_t bytes, Call call) {
    const Allocation* nearest = nullptr;
    const auto distance = [at](int64_t begin, int64_t end) { return std::max(begin - at, at - end); };
    int64_t least = distance(address_of(c.ub.bytes), address_of(c.ub.bytes) + c.physical_bytes());
    for (const auto& [end, each] : c.session.memory.by_end()) {
        if (distance(each.begin, end) < least) nearest = &each, least = distance(each.begin, end);
    }
    const int64_t page = sysconf(_SC_PAGESIZE);
    if (least > page && msync(reinterpret_cast<void*>(at / page * page), 1, MS_ASYNC)) return;  // unmapped: a crash
    const int64_t from = at - (nearest ? nearest->begin : address_of(c.ub.bytes));
    c.report.find("out-of-bounds", call, "on core %lld touches bytes %lld to %lld of %s, which has %lld",
                  whole(c.block.index), whole(from), whole(from + bytes), nearest ? nearest->name.c_str() : "UB",
                  whole(nearest ? nearest->end - nearest->begin : c.physical_bytes()));
    c.abandon_block();
}

// A pointer does not say where it came from, but it can only have come from a buffer whose address was taken.
bool is_in_reach(Core& c, int64_t at, int64_t bytes, Call call) {
    if (at + bytes <= c.reach[at / kBlock]) return true;
    c.report.find("out-of-bounds", call, "touches bytes %lld to %lld of UB, outside every buffer that gave a pointer",
                  whole(at), whole(at + bytes));
    return false;
}

void check_local(Core& c, int64_t at, int64_t bytes, Use use, Call call) {
    if (!is_in_reach(c, at, bytes, call)) return;
    c.begin(kScalarPipe, call, false);
    if (c.function.depth) {  // it runs on V, as a part of the function
        (use == Use::Read ? c.function.reads : c.function.writes).push_back({at, at + bytes, call});
    } else {
        c.touch(false, at, at + bytes, use);
    }
    c.emit();
    if (!c.values) return;
    if (use == Use::Write) return c.ub.define(at, at + bytes);
    // A word of mask bits, or a struct, may be defined only in part.
    const int count = int(std::min<int64_t>(bytes, kBlock));
    if (!any(leading(8 * count) & ~c.ub.read_mask(at, count).undefined))
        c.report.find("uninitialised", call, "takes byte %lld of UB, which was never written", whole(at));
}

void check_global(Core& c, int64_t at, int64_t bytes, Use use, Call call) {
    GlobalAccess gm(c, {reinterpret_cast<char*>(at)});
    if (!gm.admits(0, bytes, call)) c.abandon_block();
    c.begin(kScalarPipe, call, false);
    gm.touch(0, bytes, use);
    c.emit();
    if (!c.values) return;
    if (use == Use::Write) return gm.written(0, bytes);
    if (gm.has_unwritten(0, 1))
        c.report.find("uninitialised", call, "takes %s, which was never written",
                      place(c.session.memory, true, at).c_str());
}

// Finds what a thread's access lies in, and how far the next from the same code may be from it and need no new look.
__attribute__((noinline)) void locate(Core& c, Access& access, int64_t at, int64_t bytes, Use use) {
    const bool in_ub = lies_in(at, c.ub.bytes, c.physical_bytes());
    Allocation* owner = in_ub ? nullptr : c.session.memory.holding(at);
    access.region = nullptr;
    access.from = owner ? owner->begin : at, access.to = owner ? owner->end : at + bytes;
    if (owner ? owner->holds_arguments : !in_ub && is_variable(c, at)) return;
    if (!access.number) {
        if (!access.call.name) access.call = {use == Use::Read ? kThreadRead : kThreadWrite, site_of(access.code)};
        access.number = c.calls.number(access.call);
        access.of_rewrite = c.calls.number({kRewrite, access.call.site});
        access.of_indexed = c.calls.number({kIndexedWrite, access.call.site});
    }
    if (in_ub) {
        access.from = address_of(c.ub.bytes), access.to = access.from + c.physical_bytes();
    } else if (!owner) {
        return stop_stray(c, at, bytes, access.call);
    } else if (!GlobalAccess(c, {reinterpret_cast<char*>(at)}).admits(0, bytes, access.call)) {
        c.abandon_block();
    }
    access.region = &c.threads->memory.region_of(owner);
}

__attribute__((noinline)) void check_pointer(int64_t at, int64_t bytes, int alignment, Use use, const void* code) {
    if (!running || !running->session.checked) return;
    Core& c = *running;
    if (c.threads) return check_thread_access(c, c.threads->memory.access_at(code), at, bytes, alignment, use);
    const bool in_ub = lies_in(at, c.ub.bytes, c.physical_bytes());
    Allocation* owner = in_ub ? nullptr : c.session.memory.holding(at);
    if (owner ? owner->holds_arguments : !in_ub && is_variable(c, at)) return;
    const Call call{use == Use::Read ? "Pointer read" : "Pointer write", site_of(code)};
    if (!in_ub && !owner) return stop_stray(c, at, bytes, call);
    if (in_ub) check_local(c, at - address_of(c.ub.bytes), bytes, use, call);
    if (owner) check_global(c, at, bytes, use, call);
    if (use == Use::Read) c.needs_value();
}

// Nearly every access is to the kernel's own stack.
__attribute__((always_inline)) inline void hook(const void* address, int64_t bytes, int alignment, Use use,
                                                const void* code) {
    if (!lies_in(address_of(address), __builtin_frame_address(0), Fiber::kNear))
        check_pointer(address_of(address), bytes, alignment, use, code);
}

// How the compiler describes a place in the source to its handlers of undefined behaviour.
struct SourcePlace {
    const char* file;
    uint32_t line;
};

void overflows(const SourcePlace* place, const char* what) {
    if (running)
        running->report.find("overflow", {what, {place->file, int(place->line)}},
                             "overflows a signed integer on core %lld", whole(running->block.index));
}

}  // namespace

void check_thread_access(Core& c, Access& access, int64_t at, int64_t bytes, int alignment, Use use) {
    if (at < access.from || at > access.to - bytes) locate(c, access, at, bytes, use);
    if (!access.region) return;
    if ((at - access.from) & (alignment - 1)) {
        c.report.find(
            "misaligned", access.call, "touches %lld bytes at %s", whole(bytes),
            place(c.session.memory, access.region->owner, access.region->owner ? at : at - access.from).c_str());
        c.abandon_block();  // the host's own instruction may need the alignment
    }
    if (access.region->owner || is_in_reach(c, at - access.from, bytes, access.call))
        c.threads->memory.note(access, at, bytes, use);
}

#define HOOK extern "C" __attribute__((visibility("default")))
#define CALLER __builtin_return_address(0)
#define ACCESSES(prefix, bytes, alignment)                                                               \
    HOOK void prefix##read##bytes(void* address) { hook(address, bytes, alignment, Use::Read, CALLER); } \
    HOOK void prefix##write##bytes(void* address) { hook(address, bytes, alignment, Use::Write, CALLER); }
// The compiler takes 16 bytes for aligned if their type asks for 8.
#define SIZE(bytes) ACCESSES(__tsan_, bytes, std::min(bytes, 8)) ACCESSES(__tsan_unaligned_, bytes, 1)
SIZE(1)
SIZE(2)
SIZE(4)
SIZE(8)
SIZE(16)

HOOK void __tsan_read_range(void* address, size_t bytes) { hook(address, bytes, 1, Use::Read, CALLER); }
HOOK void __tsan_write_range(void* address, size_t bytes) { hook(address, bytes, 1, Use::Write, CALLER); }
HOOK void __tsan_init() {}
HOOK void __tsan_func_entry(void*) {}
HOOK void __tsan_func_exit() {}
HOOK void __tsan_vptr_read(void*) {}
HOOK void __tsan_vptr_update(void*, void*) {}

// g++ replaces the host's atomics too, as in the guard of a static variable.
#define UPDATE(bits, name, builtin)                                                                       \
    HOOK uint##bits##_t __tsan_atomic##bits##_##name(uint##bits##_t* target, uint##bits##_t value, int) { \
        return builtin(target, value, __ATOMIC_SEQ_CST);                                                  \
    }
#define ATOMICS(bits)                                                             \
    HOOK uint##bits##_t __tsan_atomic##bits##_load(uint##bits##_t* source, int) { \
        return __atomic_load_n(source, __ATOMIC_SEQ_CST);                         \
    }                                                                             \
    UPDATE(bits, store, __atomic_exchange_n)                                      \
    UPDATE(bits, exchange, __atomic_exchange_n)                                   \
    UPDATE(bits, fetch_add, __atomic_fetch_add) UPDATE(bits, fetch_sub, __atomic_fetch_sub)
ATOMICS(8)
ATOMICS(32)
ATOMICS(64)

// Only the build that looks for the cause of a wrong address has -fsanitize=signed-integer-overflow.
HOOK void __ubsan_handle_add_overflow(const SourcePlace* place) { overflows(place, "A sum"); }
HOOK void __ubsan_handle_sub_overflow(const SourcePlace* place) { overflows(place, "A difference"); }
HOOK void __ubsan_handle_mul_overflow(const SourcePlace* place) { overflows(place, "A product"); }
HOOK void __ubsan_handle_negate_overflow(const SourcePlace* place) { overflows(place, "A negation"); }
HOOK void __ubsan_handle_divrem_overflow(const SourcePlace* place) { overflows(place, "A quotient"); }

}  // namespace bn3dlab::emu
