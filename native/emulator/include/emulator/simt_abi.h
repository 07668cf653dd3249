// What the SIMT headers ask of the runtime.
#pragma once
#include "abi.h"

#pragma GCC visibility push(default)
namespace bn3dlab::emu {

// The names that the vendor's compiler builds in.
namespace simt {

struct dim3 {
    constexpr dim3(uint32_t first = 1, uint32_t second = 1, uint32_t third = 1) : x(first), y(second), z(third) {}
    uint32_t x, y, z;
};

extern __thread dim3 threadIdx, blockDim, blockIdx, gridDim;
constexpr int32_t warpSize = 32;

}  // namespace simt

constexpr int kMostThreads = 2048;

// What the lanes of a warp have brought to one operation.
struct Lanes {
    uint32_t active;
    uint64_t values[simt::warpSize];
};

void run_threads(simt::dim3, void (*function)(void*), void* arguments);
void enter_thread(int64_t launch_bound, Call);  // the build begins each __simt_vf__ function with it
void wait_for_threads(Call);
int exchange_in_warp(uint64_t value, Lanes&, Call);  // returns the caller's lane

// No other thread runs between these two.
void begin_atomic(const void* address, void* old, int bytes, Call);
void end_atomic(void* address, const void* value, int bytes);

double inverse_erfc(double);

}  // namespace bn3dlab::emu
#pragma GCC visibility pop
