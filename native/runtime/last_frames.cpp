// When a worker crashes, or is told that its kernel hangs, writes the call stack for addr2line and then dies.
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>
#include <unwind.h>

#include <initializer_list>

namespace {

constexpr int kMostFrames = 64;
int file = -1;
char spare_stack[1 << 16];  // the kernel may have run out of its own

_Unwind_Reason_Code write_frame(_Unwind_Context* context, void* written) {
    int is_exact = 0;
    uintptr_t address = _Unwind_GetIPInfo(context, &is_exact);
    if (!is_exact) --address;  // a return address already belongs to the next line
    Dl_info library;
    if (dladdr(reinterpret_cast<void*>(address), &library)) {
        char line[4200];
        const size_t offset = address - reinterpret_cast<uintptr_t>(library.dli_fbase);
        const int length = snprintf(line, sizeof line, "%zx %.4096s\n", offset, library.dli_fname);
        if (write(file, line, length) != length) return _URC_END_OF_STACK;
    }
    return ++*static_cast<int*>(written) < kMostFrames ? _URC_NO_REASON : _URC_END_OF_STACK;
}

void on_fatal_signal(int number) {
    alarm(2);  // unwinding may wait for a lock that the kernel held
    int written = 0;
    _Unwind_Backtrace(write_frame, &written);
    raise(number);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void bn3dlab_keep_last_frames(int descriptor) {
    file = descriptor;
    stack_t stack = {};
    stack.ss_sp = spare_stack;
    stack.ss_size = sizeof spare_stack;
    sigaltstack(&stack, nullptr);
    struct sigaction action = {};
    action.sa_handler = on_fatal_signal;
    action.sa_flags = SA_ONSTACK | SA_RESETHAND;
    for (const int number : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP, SIGUSR2}) {
        sigaction(number, &action, nullptr);
    }
}
