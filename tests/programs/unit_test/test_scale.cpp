// Its unit test, in the vendor's form.
#include "gtest/gtest.h"
#include "tikicpulib.h"

extern "C" __global__ __aicore__ void scale(GM_ADDR x, GM_ADDR workspace, GM_ADDR tiling);

TEST(Scale, TakesTheKeyThatTheTestSets) {
    float *x = (float*)AscendC::GmAlloc(64), *y = (float*)AscendC::GmAlloc(64);
    ScaleTiling tiling{8, 3};
    x[15] = 5;
    AscendC::SetKernelMode(KernelMode::AIV_MODE);
    for (const int key : {1, 2}) {
        ICPU_SET_TILING_KEY(key);
        ICPU_RUN_KF(scale, 2, (uint8_t*)x, (uint8_t*)y, (uint8_t*)&tiling);
        EXPECT_EQ(y[15], key == 1 ? 15 : 8);
    }
    AscendC::GmFree(x);
    AscendC::GmFree(y);
}
