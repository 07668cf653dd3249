// `bn3dlab emulate` holds the other end of a pipe. However it dies, the program and its children go with it.
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static int lifeline;

static void* watch(void*) {
    char byte;
    ssize_t got = read(lifeline, &byte, 1);
    while (got < 0 && errno == EINTR) got = read(lifeline, &byte, 1);
    if (got == 0) kill(-getpid(), SIGKILL);  // the program leads its own process group
    return nullptr;
}

__attribute__((constructor)) static void start_watching() {
    const char* descriptor = getenv("BN3DLAB_EMULATOR_LIFELINE");
    if (!descriptor) return;
    lifeline = atoi(descriptor);
    unsetenv("BN3DLAB_EMULATOR_LIFELINE");  // it is not for the program's children
    pthread_t watcher;
    pthread_create(&watcher, nullptr, watch, nullptr);
}
