// A small fp32 NCDHW kernel for the tuner's tests. Letter n of $TOY_FAULTS says how it misbehaves with the knob at n.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tiling.h"

using namespace bn3dlab;

BN3DLAB_EXPORT bool bn3dlab_entry(const void* tiling, void* const* tensors, const double* scalars, ForTiles) {
    const Tiling& t = *static_cast<const Tiling*>(tiling);
    const char* faults = getenv("TOY_FAULTS");
    const char fault = faults && t.n < int64_t(strlen(faults)) ? faults[t.n] : '.';
    static int launches[1000];
    const int launch = ++launches[t.n];
    if (fault == 'h') {  // hangs until the file `go` exists, and leaves a file to say that it does
        char name[32];
        snprintf(name, sizeof name, "hung-%d", getpid());
        fclose(fopen(name, "w"));
        while (access("go", F_OK)) usleep(1000);
    }
    if (fault == 'a' || (fault == 'l' && launch > 12)) fputs("last words\n", stderr), abort();
    if (fault == 'm' && launch == 1) {  // holds 400 MiB, for long enough to be seen
        static void* volatile held;
        memset(held = malloc(400 << 20), 1, 400 << 20);
        usleep(300000);
    }
    if (fault == 'x') exit(0);
    if (fault == 'p')
        for (int line = 0; line < 20000; ++line) puts("chatter");
    const auto in = [&](int n) { return static_cast<float*>(tensors[n]); };
    const float r = float(double(t.channels) / t.elements);
    for (int64_t i = 0; i < t.elements; ++i) {
        const int64_t c = i / t.plane % t.channels;
        const float s = sqrtf(in(6)[c] + float(scalars[0]));
        const float y = (in(0)[i] - (in(1)[i] - in(5)[c]) * in(2)[c] * r / s - in(3)[c] * r) * in(4)[c] / s;
        const bool adds = fault == '+' || (fault == 'r' && launch > 1);
        in(7)[i] = adds ? in(7)[i] + y : fault == 'w' ? -y : y;
    }
    if (fault == 'i') in(0)[0] += 1;
    return true;
}
