// Exposes a kernel folder's tiling.h to Python. That header defines the struct Tiling and:
//   void default_knobs(const Case&, const Machine&, Knobs&)
//   Tiling make_tiling(const Case&, const Machine&, const Knobs&, Refusal&)
// and, each only with its macro:
//   void baseline_knobs(const Case&, const Machine&, Knobs&)   BN3DLAB_BASELINE, which is the baseline's label
//   void describe(const Tiling&, Say)                          BN3DLAB_DESCRIBES_TILING
//   int64_t workspace_bytes(const Tiling&)                     BN3DLAB_NEEDS_WORKSPACE, for an AscendC kernel
#include <string.h>

#include <type_traits>

#include "runtime/nearest.h"
#include "tiling.h"

using namespace bn3dlab;

// The search compares tilings byte by byte to find the knobs that change nothing.
static_assert(std::has_unique_object_representations_v<Tiling>, "Tiling must hold integers and no padding");

BN3DLAB_EXPORT int64_t bn3dlab_tiling_bytes() { return sizeof(Tiling); }

BN3DLAB_EXPORT void bn3dlab_default_knobs(const Case* c, const Machine* machine, Knobs* knobs) {
    default_knobs(*c, *machine, *knobs);
}

BN3DLAB_EXPORT void bn3dlab_make_tiling(const Case* c, const Machine* machine, const Knobs* knobs, void* out,
                                        Refusal* refusal) {
    const Tiling tiling = make_tiling(*c, *machine, *knobs, *refusal);
    memcpy(out, &tiling, sizeof tiling);
}

BN3DLAB_EXPORT double bn3dlab_distance(const Case* a, const Case* b) { return nearest::distance(*a, *b); }

#ifdef BN3DLAB_BASELINE
BN3DLAB_EXPORT const char* bn3dlab_baseline_knobs(const Case* c, const Machine* machine, Knobs* knobs) {
    baseline_knobs(*c, *machine, *knobs);
    return BN3DLAB_BASELINE;
}
#endif

#ifdef BN3DLAB_DESCRIBES_TILING
BN3DLAB_EXPORT void bn3dlab_describe(const Tiling* tiling, Say say) { describe(*tiling, say); }
#endif

#ifdef BN3DLAB_NEEDS_WORKSPACE
BN3DLAB_EXPORT int64_t bn3dlab_workspace_bytes(const Tiling* tiling) { return workspace_bytes(*tiling); }
#endif
