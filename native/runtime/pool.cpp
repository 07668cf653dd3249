// The process's only thread pool of ours, and the same dealing of tiles on a framework's OpenMP team.
//
// The caller never waits for a worker to arrive, only for tiles that a worker has already taken. On a
// busy machine a call therefore slows to one thread's speed, where a barrier would cost a time slice.
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

#include <atomic>
#include <initializer_list>
#include <new>
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "runtime/abi.h"

namespace bn3dlab {
namespace {

constexpr int64_t kMaxThreads = 256;
// Longer than Python takes between two calls, far shorter than a time slice.
constexpr int64_t kSpinNs = 100'000;
constexpr int64_t kOpen = int64_t{1} << 32;

int64_t now_ns() {
    timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * int64_t{1'000'000'000} + t.tv_nsec;
}

// One thread's place to wait: a brief spin, then sleep.
class Waiter {
public:
    template <class Ready>
    void wait(Ready ready, bool yield) {
        for (const int64_t until = now_ns() + kSpinNs; now_ns() < until;) {
            if (ready()) return;
            if (yield) sched_yield();
        }
        pthread_mutex_lock(&mutex_);
        asleep_ = true;
        while (!ready()) pthread_cond_wait(&woken_, &mutex_);
        asleep_ = false;
        pthread_mutex_unlock(&mutex_);
    }

    void wake() {
        if (!asleep_) return;
        pthread_mutex_lock(&mutex_);
        pthread_mutex_unlock(&mutex_);
        pthread_cond_signal(&woken_);
    }

private:
    std::atomic<bool> asleep_{false};
    pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t woken_ = PTHREAD_COND_INITIALIZER;
};

// 128 bytes keep neighbours off each other's pair of cache lines.
struct alignas(128) Share {
    std::atomic<int64_t> next;
    int64_t end;
};

struct Job {
    TileFunction function;
    const void* context;
    int64_t threads;
    Share shares[kMaxThreads];

    void deal(TileFunction new_function, const void* new_context, int64_t tiles, int64_t new_threads) {
        function = new_function, context = new_context, threads = new_threads;
        for (int64_t k = 0, first = 0; k < threads; ++k) {
            shares[k].next.store(first, std::memory_order_relaxed);
            shares[k].end = first += tiles / threads + (k < tiles % threads);
        }
    }

    // A thread takes its own share first, which is the part already in its cache, then helps the others.
    void drain(int64_t own) {
        for (int64_t k = 0; k < threads && own < threads; ++k) {
            Share& share = shares[(own + k) % threads];
            while (share.next.load(std::memory_order_relaxed) < share.end) {
                const int64_t tile = share.next.fetch_add(1, std::memory_order_relaxed);
                if (tile < share.end) function(context, tile, tile + 1);
            }
        }
    }
};

// Seat 0 is the caller's.
struct alignas(128) Seat {
    std::atomic<bool> called{false};
    Waiter waiter;
};

struct Pool {
    std::atomic<bool> busy{false};
    int64_t started = 1;
    // kOpen while workers may join the job below, plus the number that are in it.
    alignas(128) std::atomic<int64_t> door{0};
    Job job;
    Seat seats[kMaxThreads];
} pool;

bool join() {
    for (int64_t door = pool.door; door & kOpen;)
        if (pool.door.compare_exchange_weak(door, door + 1)) return true;
    return false;
}

void* work(void* argument) {
    Seat& seat = *static_cast<Seat*>(argument);
    for (;;) {
        // An idle worker yields, in case it shares a core with a thread that has work.
        seat.waiter.wait([&] { return seat.called.load(); }, true);
        seat.called = false;
        if (!join()) continue;
        pool.job.drain(&seat - pool.seats);
        if (--pool.door == 0) pool.seats[0].waiter.wake();
    }
}

void start_workers(int64_t threads) {
    // Workers inherit this mask, which leaves Ctrl-C to Python's threads.
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    for (pthread_t id; pool.started < threads; ++pool.started) {
        // If the system refuses a thread, the others take its share.
        if (pthread_create(&id, nullptr, work, &pool.seats[pool.started]) != 0) break;
        pthread_detach(id);
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void for_tiles(TileFunction function, const void* context, int64_t tiles, int64_t threads) {
    if (threads > tiles) threads = tiles;
    if (threads > kMaxThreads) threads = kMaxThreads;
    if (threads <= 1 || pool.busy.exchange(true)) return function(context, 0, tiles);

    if (pool.started < threads) start_workers(threads);
    pool.job.deal(function, context, tiles, threads);
    pool.door = kOpen;
    for (int64_t k = 1; k < threads; ++k) {
        pool.seats[k].called = true;
        pool.seats[k].waiter.wake();
    }
    pool.job.drain(0);
    pool.door -= kOpen;
    pool.seats[0].waiter.wait([] { return pool.door == 0; }, false);
    pool.busy = false;
}

// A forked child has none of the workers, and may have inherited a held lock.
__attribute__((constructor)) void reset_after_fork() {
    pthread_atfork(nullptr, nullptr, [] { new (&pool) Pool; });
}

// torch.set_flush_denormal and fast-math libraries switch a thread to flush-to-zero, which would make the bits
// depend on who ran a tile. Our workers start inside such a scope, so they inherit the default too.
class DefaultRounding {
#if defined(__x86_64__)
    // The SSE unit's register alone: fesetenv also reloads the x87's state, which takes as long as a small kernel.
    static constexpr unsigned kDefault = 0x1f80;
    const unsigned before_ = _mm_getcsr();

public:
    DefaultRounding() { _mm_setcsr(kDefault); }
    ~DefaultRounding() { _mm_setcsr(before_); }
#else
    fenv_t before_;

public:
    DefaultRounding() { fegetenv(&before_), fesetenv(FE_DFL_ENV); }
    ~DefaultRounding() { fesetenv(&before_); }
#endif
};

// Between a model's layers, the framework's OpenMP workers spin on the cores that ours would need. So a layer
// borrows them. These are GOMP_parallel, omp_get_thread_num and omp_get_max_threads, which LLVM's runtime has too.
struct Team {
    void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags);
    int (*member)();
    int (*size)();
};
std::atomic<const Team*> team;

void for_tiles_on_team(TileFunction function, const void* context, int64_t tiles, int64_t threads) {
    for (const int64_t most : {tiles, kMaxThreads, int64_t{team.load()->size()}})
        if (threads > most) threads = most;
    if (threads <= 1) return function(context, 0, tiles);
    Job job;
    job.deal(function, context, tiles, threads);
    const auto run = [](void* shared) {
        const DefaultRounding rounding;
        static_cast<Job*>(shared)->drain(team.load()->member());
    };
    team.load()->parallel(run, &job, 0, 0);  // the whole team: libgomp ends the threads that a smaller one leaves out
}

}  // namespace

// `borrowed` is null for our own pool. It must outlive the process's last call.
BN3DLAB_EXPORT bool bn3dlab_call(CpuEntry entry, const void* tiling, void* const* tensors, const double* scalars,
                                 const void* borrowed) {
    const DefaultRounding rounding;
    if (borrowed) team = static_cast<const Team*>(borrowed);
    return entry(tiling, tensors, scalars, borrowed ? for_tiles_on_team : for_tiles);
}

}  // namespace bn3dlab
