// Runs the threads of a SIMT function.
#include <alloca.h>

#include "cores.h"

namespace bn3dlab::emu {

__thread simt::dim3 simt::threadIdx, simt::blockDim, simt::blockIdx, simt::gridDim;

namespace {

using simt::warpSize;

#define OWN_FRAME __attribute__((noinline))

OWN_FRAME void run_to_end(Threads& threads) {
    try {
        threads.function(threads.arguments);
    } catch (const Stop&) {
        threads.stopped = true;  // the frames above may be another thread's, so it is thrown again from the scheduler
    }
    threads.all[threads.current].state = Thread::Ended;
    _longjmp(threads.scheduler, 1);
}

OWN_FRAME void begin_thread(Threads& threads) {
    threads.stack_top = static_cast<char*>(__builtin_frame_address(0));
    run_to_end(threads);
}

OWN_FRAME void keep_stack(Threads& threads, Thread& thread) {
    thread.stack.assign(static_cast<char*>(__builtin_frame_address(0)), threads.stack_top);
    _longjmp(threads.scheduler, 1);
}

OWN_FRAME void restore_stack(Threads& threads, Thread& thread, volatile char* room) {
    *room = 0;
    memcpy(threads.stack_top - thread.stack.size(), thread.stack.data(), thread.stack.size());
    _longjmp(thread.context, 1);
}

// The room keeps the frames that restore the stack below what they restore.
OWN_FRAME void resume_thread(Threads& threads, Thread& thread) {
    restore_stack(threads, thread, static_cast<char*>(alloca(thread.stack.size() + 512)));
}

// Until it ends or waits.
OWN_FRAME void run_thread(Threads& threads, int index) {
    const simt::dim3 size = simt::blockDim;
    simt::threadIdx = {index % size.x, index / size.x % size.y, index / size.x / size.y};
    threads.current = index;
    threads.memory.switch_to(index);
    if (!_setjmp(threads.scheduler)) {
        Thread& thread = threads.all[threads.current];
        thread.state == Thread::New ? begin_thread(threads) : resume_thread(threads, thread);
    }
    threads.memory.switch_to(threads.current);  // its last store is judged before anything is ordered after it
    if (threads.stopped) throw Stop{};
}

OWN_FRAME void wait(Threads& threads, Thread::State state, Call call) {
    Thread& thread = threads.all[threads.current];
    thread.state = state, thread.call = call;
    ++threads.waits;
    if (!_setjmp(thread.context)) keep_stack(threads, thread);
}

bool is_same(Call a, Call b) { return a.site.line == b.site.line && a.site.file == b.site.file && a.name == b.name; }

// Until each lane has ended or is at a barrier. Of lanes that have diverged, those on the earliest line go first, so
// that they catch up with those that wait after the branch.
void run_warp(Threads& threads, int first) {
    Thread* const lanes = &threads.all[first];
    const int count = int(std::min<int64_t>(warpSize, threads.count - first));
    while (true) {
        const Thread* earliest = nullptr;
        for (int lane = 0; lane < count; ++lane) {
            if (lanes[lane].state <= Thread::Ready) run_thread(threads, first + lane);
            if (lanes[lane].state != Thread::InWarp) continue;
            if (!earliest || lanes[lane].call.site.line < earliest->call.site.line) earliest = &lanes[lane];
        }
        if (!earliest) return;
        threads.lanes.active = 0;
        for (int lane = 0; lane < warpSize; ++lane) {
            const bool active =
                lane < count && lanes[lane].state == Thread::InWarp && is_same(lanes[lane].call, earliest->call);
            threads.lanes.values[lane] = active ? lanes[lane].value : kPoison * 0x1000100010001u;
            threads.lanes.active |= uint32_t{active} << lane;
            if (active) lanes[lane].state = Thread::Ready;
        }
        threads.memory.order_warp(first / warpSize);
    }
}

// Returns false if no thread is at a barrier.
bool pass_barrier(Core& c, Threads& threads) {
    const auto begin = threads.all.begin(), end = begin + threads.count;
    const auto has_ended = [](const Thread& thread) { return thread.state == Thread::Ended; };
    const auto waiting = std::find_if_not(begin, end, has_ended), absent = std::find_if(begin, end, has_ended);
    if (waiting == end) return false;
    if (absent != end) {
        c.report.find("flag", waiting->call,
                      "would wait forever on core %lld: %lld of %lld threads end without reaching it, the first being "
                      "thread %lld",
                      whole(c.block.index), whole(std::count_if(begin, end, has_ended)), whole(threads.count),
                      whole(absent - begin));
    }
    for (auto thread = begin; thread != end; ++thread) {
        if (!has_ended(*thread)) thread->state = Thread::Ready;
    }
    threads.memory.order_all();
    return true;
}

Threads& threads_for(Call call) {
    if (!core().threads) trap("is called outside a SIMT function", call);
    return *core().threads;
}

}  // namespace

void run_threads(simt::dim3 size, void (*function)(void*), void* arguments) {
    Core& c = core();
    if (c.surveys) {  // a thread's addresses may come from any value, and no step of it can be skipped
        c.launch.survey.met_threads = true;
        c.abandon_block();
    }
    Threads& threads = c.launch.threads;
    if (c.threads) trap("starts a SIMT function from within another", threads.call);
    threads.count = int64_t(std::min(1e18, double(size.x) * size.y * size.z));
    threads.call = c.launch.call;
    threads.function = function, threads.arguments = arguments;
    threads.stopped = false, threads.waits = threads.operations = 0;
    const int count = int(std::min<int64_t>(threads.count, kMostThreads));
    if (int(threads.all.size()) < count) threads.all.resize(count);
    for (int index = 0; index < count; ++index) threads.all[index].state = Thread::New;
    threads.memory.start(c, count);
    simt::blockDim = size;
    c.threads = &threads;
    try {
        do {
            for (int first = 0; first < count; first += warpSize) run_warp(threads, first);
            if (count < threads.count) trap("starts more than 2048 threads", threads.call);
        } while (pass_barrier(c, threads));
    } catch (const Stop&) {
        leave_threads(c);
        throw;
    }
    leave_threads(c);
}

void leave_threads(Core& c) {
    Threads& threads = *std::exchange(c.threads, nullptr);
    c.begin(kVectorPipe, threads.call, false);
    threads.memory.finish();
    c.record.work.form = VectorWork::kThreads;
    c.record.threads = {std::min<int64_t>(threads.count, kMostThreads),
                        threads.memory.accesses,
                        threads.memory.atomics,
                        threads.waits,
                        threads.operations,
                        threads.memory.sectors};
    c.emit();
}

void enter_thread(int64_t launch_bound, Call call) {
    Threads& threads = threads_for(call);
    if (threads.current) return;
    threads.call = call;
    if (within("LAUNCH_BOUND", launch_bound, 1, kMostThreads, call) && threads.count > launch_bound) {
        core().report.find("api-limit", call, "is started with %lld threads, and its launch bound is %lld",
                           whole(threads.count), whole(launch_bound));
    }
    if (threads.count > kMostThreads) throw Stop{};
}

void wait_for_threads(Call call) { wait(threads_for(call), Thread::AtBarrier, call); }

int exchange_in_warp(uint64_t value, Lanes& lanes, Call call) {
    Threads& threads = threads_for(call);
    threads.all[threads.current].value = value;
    wait(threads, Thread::InWarp, call);
    lanes = threads.lanes;
    return threads.current % warpSize;
}

static void thread_access(const void* address, int bytes, Use use, Call call) {
    Core& c = core();
    // No code lies at so low an address.
    Access& access = threads_for(call).memory.access_at(reinterpret_cast<void*>(uintptr_t{c.calls.number(call)}));
    access.call = call;
    if (c.session.checked) check_thread_access(c, access, address_of(address), bytes, bytes, use);
}

Doubt access_in_thread(void* address, void* value, int bytes, bool write, Call call) {
    thread_access(address, bytes, write ? Use::Write : Use::Read, {write ? kThreadWrite : kThreadRead, call.site});
    write ? memcpy(address, value, bytes) : memcpy(value, address, bytes);
    return Doubt::None;
}

void begin_atomic(const void* address, void* old, int bytes, Call call) {
    thread_access(address, bytes, Use::Atomic, call);
    memcpy(old, address, bytes);
}

void end_atomic(void* address, const void* value, int bytes) { memcpy(address, value, bytes); }

// Newton's method on the logarithm, which is concave, so that it converges from any start.
double inverse_erfc(double y) {
    if (y > 1) return -inverse_erfc(2 - y);
    if (!(y > 0)) return y == 0 ? __builtin_inf() : __builtin_nan("");
    double x = __builtin_sqrt(0 - __builtin_log(y));
    for (int step = 0; step < 8; ++step) {
        const double tail = __builtin_erfc(x);
        x += __builtin_log(tail / y) * tail * __builtin_exp(x * x) * 0.886226925452758;
    }
    return x;
}

}  // namespace bn3dlab::emu
