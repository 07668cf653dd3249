// What a host tiling function asks about the chip.
#pragma once
#include "../emulator/language.h"

namespace platform_ascendc {

enum class CoreMemType { UB, L2 };

class PlatformAscendC {
public:
    uint32_t GetCoreNumAiv() const { return static_cast<uint32_t>(constant("cores")); }
    void GetCoreMemSize(CoreMemType type, uint64_t& bytes) const {
        bytes = constant(type == CoreMemType::UB ? "ub_bytes" : "l2_bytes");
    }

private:
    static uint64_t constant(const char* name) {
        return static_cast<uint64_t>(bn3dlab::emu::chip_constant(bn3dlab::emu::kBuild, name));
    }
};

struct PlatformAscendCManager {
    static PlatformAscendC* GetInstance(const char* = nullptr) {
        static PlatformAscendC platform;
        return &platform;
    }
};

}  // namespace platform_ascendc
