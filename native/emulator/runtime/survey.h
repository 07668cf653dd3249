// Follows only the addresses in GM, in the place of the checker and the cost model, so that huge tensors take a second.
#pragma once
#include "memory.h"
#include "record.h"

namespace bn3dlab::emu {

// What all the launches of a session have stored into one allocation, or loaded from it.
struct Covered {
    Allocation bytes;
    Call call{};
};
using Coverage = std::map<std::pair<int64_t, bool>, Covered>;  // by the allocation's start, and true for stores

class Survey {
public:
    Survey(Report& report, const Calls& calls, Allocations& memory, int64_t blocks)
        : report_(report), calls_(calls), memory_(memory), blocks_(blocks), steps_of_(blocks) {}

    // Returns false if the block is to be cut short. `meetings` counts its waits for other cores.
    bool read(const Record& record, int32_t meetings);
    void finish(Coverage&);

    int64_t finished = 0;      // blocks
    bool met_threads = false;  // a block was cut short at a SIMT function
    bool steered = false;      // a block has asked for an integer

private:
    // Addresses that have advanced in equal steps.
    struct Progress {
        int64_t last = -1, step = 0;
    };

    struct Piece {
        int64_t from, to;
        int32_t block, meetings;
        uint16_t call;
        Use use;
    };

    // One call's accesses to one allocation.
    struct Track {
        const Allocation* owner;
        Use use;
        int32_t block = -1;
        Progress progress{};
        std::map<int32_t, int64_t> starts{};  // of each block
        std::vector<Piece> pieces{};
    };

    Track& track_of(const Record&, Use);
    void advance(Progress&, int64_t at, const Track&, uint16_t call, int32_t block);
    void find_two_writers(const std::vector<Piece>& sorted);

    Report& report_;
    const Calls& calls_;
    Allocations& memory_;
    const int64_t blocks_;
    int64_t steps_ = 0;
    std::vector<int64_t> steps_of_;           // each block
    std::vector<std::vector<Track>> tracks_;  // by call
    bool reads_values_ = false;
};

void report_gaps(Report&, Allocations&, Coverage&);

}  // namespace bn3dlab::emu
