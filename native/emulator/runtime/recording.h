// A launch's steps as whole numbers, so that it can be timed again under other constants without its source.
#pragma once
#include <math.h>
#include <stdio.h>

#include "schedule.h"

namespace bn3dlab::emu {

constexpr int64_t kRecordingVersion = 1;

// Writes and reads alike: `exchange` takes each number, and returns what it is to be. Counters and addresses go as
// differences, which repeat from tile to tile and so compress.
template <class F>
void exchange_numbers(Issued& issued, F exchange) {
    const auto plain = [&](auto&... fields) {
        ((fields = std::decay_t<decltype(fields)>(exchange(llround(double(fields))))), ...);
    };
    const auto since = [&](int64_t& last, auto& field) { field = last += exchange(int64_t(field) - last); };
    const auto each = [&](auto& list, auto visit) {
        list.resize(exchange(int64_t(list.size())));
        for (auto& item : list) visit(item);
    };
    plain(issued.space, issued.tiling_bytes);
    each(issued.rendezvous, [&](RendezvousTime& rendezvous) { plain(rendezvous.missing); });
    each(issued.blocks, [&](BlockScript& block) {
        plain(block.script);
        each(block.origins, plain);
    });
    each(issued.scripts, [&](Script& script) {
        std::map<int, int64_t> tokens, offsets;
        each(script.steps, [&](Step& step) {
            ScalarWork& work = step.scalar;
            plain(step.kind, step.pipe, step.cycles, work.operations, work.new_operations, work.new_calls,
                  work.queue_calls, work.accesses, work.misses);
            since(tokens[step.kind], step.token);
        });
        each(script.copies, [&](Copy& copy) {
            plain(copy.allocation, copy.write, copy.bypass, copy.pitch, copy.run_bytes, copy.runs, copy.moved,
                  copy.straddles, copy.expanded, copy.ragged);
            since(offsets[copy.allocation], copy.offset);
        });
    });
}

// Adds a line to the file.
inline void write_recording(Issued issued, const char* path) {
    FILE* const file = fopen(path, "a");
    if (!file) return perror(path);
    fprintf(file, "%lld", whole(kRecordingVersion));
    exchange_numbers(issued, [&](int64_t number) { return fprintf(file, " %lld", whole(number)), number; });
    fputc('\n', file);
    fclose(file);
}

}  // namespace bn3dlab::emu
