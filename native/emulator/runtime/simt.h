// The threads of the SIMT function that a core is running. No core waits for another within one, so a launch has one
// set.
#pragma once
#include <setjmp.h>

#include "simt_memory.h"

namespace bn3dlab::emu {

// Threads run one after another on the core's stack. One that has to wait takes its part of the stack away with it.
struct Thread {
    enum State : uint8_t { New, Ready, InWarp, AtBarrier, Ended };
    State state;
    Call call;       // at which it waits
    uint64_t value;  // that it brings to a warp operation
    jmp_buf context;
    std::vector<char> stack;
};

struct Threads {
    ThreadMemory memory;
    std::vector<Thread> all;
    int64_t count = 0;
    int current = 0;
    Call call{};
    void (*function)(void*) = nullptr;
    void* arguments = nullptr;
    jmp_buf scheduler;
    char* stack_top = nullptr;
    bool stopped = false;  // by a finding
    Lanes lanes;           // of the warp operation that is being completed
    int64_t waits = 0, operations = 0;
};

void leave_threads(Core&);
void check_thread_access(Core&, Access&, int64_t at, int64_t bytes, int alignment, Use);

}  // namespace bn3dlab::emu
