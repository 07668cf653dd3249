// Entries for instructions under test. All work on UB images: `a`, `b` and `out` are copied in whole,
// and `out` is copied back.
#pragma once
#include <initializer_list>

#include "kernel_operator.h"

using namespace AscendC;

constexpr uint32_t kBytes = 4096;

struct Images {
    LocalTensor<uint8_t> a, b, out;
    __gm__ uint8_t* gm;  // a, in GM
    const int64_t* n;    // the test's numbers
};

template <class Body>
__global__ __vector__ void probe(__gm__ uint8_t* a, __gm__ uint8_t* b, __gm__ uint8_t* out, const int64_t* n,
                                 bool saturate, Body body) {
    TPipe pipe;
    SetCtrlSpr<48, 48>(!saturate);
    LocalTensor<uint8_t> images[3];
    GlobalTensor<uint8_t> gm;
    int next = 0;
    for (__gm__ uint8_t* address : {a, b, out}) {
        TBuf<> buffer;
        pipe.InitBuffer(buffer, kBytes);
        gm.SetGlobalBuffer(address);
        DataCopy(images[next++] = buffer.Get<uint8_t>(), gm, kBytes);
    }
    PipeBarrier<PIPE_ALL>();
    body(Images{images[0], images[1], images[2], a, n});
    PipeBarrier<PIPE_ALL>();
    DataCopy(gm, images[2], kBytes);
    ResetCtrlSpr<48, 48>();
}

#define ENTRY(name, ...)                                                                              \
    extern "C" __attribute__((visibility("default"))) void name(uint8_t* a, uint8_t* b, uint8_t* out, \
                                                                const int64_t* n, bool saturate) {    \
        probe<<<1>>>(a, b, out, n, saturate, [](const Images& m) { __VA_ARGS__; });                   \
    }

template <class T>
__ubuf__ T* at(const LocalTensor<uint8_t>& image) {
    return (__ubuf__ T*)image.GetPhyAddr();
}

#define VIEW(image, T) m.image.ReinterpretCast<T>()

inline GlobalTensor<int32_t> source(const Images& m) {
    GlobalTensor<int32_t> tensor;
    tensor.SetGlobalBuffer((__gm__ int32_t*)m.gm);
    return tensor;
}

#if __NPU_ARCH__ == 3510
using namespace AscendC::Reg;

// Runs `step` on each register of the images, under a mask of the first n[0] elements.
template <class T, class Step>
void registers(const Images& m, Step step) {
    __VEC_SCOPE__ {
        constexpr uint32_t lanes = VECTOR_REG_WIDTH / sizeof(T);
        RegTensor<T> d, x, y;
        MaskReg all = CreateMask<T>();
        uint32_t count = m.n[0];
        for (uint32_t i = 0; i < kBytes / sizeof(T); i += lanes) {
            MaskReg mask = UpdateMask<T>(count);
            LoadAlign(x, at<T>(m.a) + i);
            LoadAlign(y, at<T>(m.b) + i);
            LoadAlign(d, at<T>(m.out) + i);
            step(d, x, y, mask);
            StoreAlign(at<T>(m.out) + i, d, all);
        }
    }
}

#define REG(name, T, ...) \
    ENTRY(name, registers<T>(m, [](auto& d, auto& x, [[maybe_unused]] auto& y, MaskReg& mask) { __VA_ARGS__; }))
#endif
