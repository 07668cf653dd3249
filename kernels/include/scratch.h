// Memory that starts on a cache line and is freed with its scope. Not zeroed; null if there was none.
#pragma once
#include <stdlib.h>

#include "include/lanes.h"

namespace bn3dlab {

template <class Item>
class Scratch {
public:
    explicit Scratch(int64_t count) {
        if (count * sizeof(Item) <= sizeof small_)
            memory_ = small_;
        else if (posix_memalign(&memory_, kLineBytes, count * sizeof(Item)))
            memory_ = nullptr;
    }
    Scratch(const Scratch&) = delete;
    ~Scratch() {
        if (memory_ != small_) free(memory_);
    }

    operator Item*() const { return static_cast<Item*>(memory_); }

private:
    // An aligned allocation takes as long as a kernel on a few elements.
    alignas(kLineBytes) mutable unsigned char small_[2048];
    void* memory_;
};

}  // namespace bn3dlab
