// The memory roof: READS arrays in and WRITES arrays out, with next to no arithmetic between.
#include "include/simd.h"
#include "runtime/abi.h"

namespace bn3dlab {
namespace {

constexpr int64_t kTileBytes = 65536;
constexpr int64_t kStepBytes = 4 * sizeof(Bits);

struct Shape {
    int64_t bytes, threads, prefetch_bytes;
};

struct Work {
    char* arrays[READS + WRITES];
    int64_t bytes, prefetch_bytes;
};

void run_tiles(const void* context, int64_t first, int64_t last) {
    const Work w = *static_cast<const Work*>(context);
    const int64_t end = last * kTileBytes < w.bytes ? last * kTileBytes : w.bytes;
    for (int64_t i = first * kTileBytes; i < end; i += kStepBytes) {
        Bits v[4]{};
        for (int a = 0; a < READS; ++a) {
            if (w.prefetch_bytes) prefetch<kStepBytes>(w.arrays[a] + i, w.prefetch_bytes);
            for (int n = 0; n < 4; ++n) v[n] ^= read<Bits>(w.arrays[a] + i + n * sizeof(Bits));
        }
        for (int a = READS; a < READS + WRITES; ++a)
            for (int n = 0; n < 4; ++n) write<STREAM>(w.arrays[a] + i + n * sizeof(Bits), v[n]);
    }
    if (STREAM) finish_streaming();
}

}  // namespace

// Each array is used from its first cache line on, and the last partial step is left out.
BN3DLAB_EXPORT bool bn3dlab_entry(const void* tiling, void* const* tensors, const double*, ForTiles for_tiles) {
    const Shape& shape = *static_cast<const Shape*>(tiling);
    Work w{{}, (shape.bytes - kLineBytes) / kStepBytes * kStepBytes, shape.prefetch_bytes};
    for (int a = 0; a < READS + WRITES; ++a) {
        char* array = static_cast<char*>(tensors[a]);
        w.arrays[a] = array + elements_to_line(array);
    }
    for_tiles(run_tiles, &w, (w.bytes + kTileBytes - 1) / kTileBytes, shape.threads);
    return true;
}

}  // namespace bn3dlab
