// Counts the basic blocks that run. It is linked, itself not instrumented, into each library that a search builds.
#include <stdint.h>
#include <stdlib.h>

extern "C" {

__attribute__((visibility("hidden"))) extern const char __ehdr_start[], __etext[];

// No two calls lie within four bytes, so a quarter of a return address names a block.
static const int64_t blocks = (__etext - __ehdr_start) / 4 + 1;
static uint8_t* const counts = static_cast<uint8_t*>(calloc(blocks, 1));

void __sanitizer_cov_trace_pc() {
    if (!counts) return;  // another file's static constructor may come before ours
    uint8_t& count = counts[(static_cast<const char*>(__builtin_return_address(0)) - __ehdr_start) / 4];
    count += count < 255;
}

__attribute__((visibility("default"))) uint8_t* bn3dlab_block_counts(int64_t* size) {
    *size = blocks;
    return counts;
}
}
