// Findings and launches, written as one JSON object a line. bn3dlab/emulator/results.py reads them by their keys.
#pragma once
#include <stdio.h>

#include <string>
#include <vector>

#include "../include/emulator/abi.h"

namespace bn3dlab::emu {

inline constexpr const char* kPipeNames[kPipes] = {"S", "V", "MTE2", "MTE3"};

// Ends the current block, when going on would mean nothing. A finding has been made.
struct Stop {};

// Begins the file of a Site that is a place in a library's code.
constexpr char kCodeMark = '@';

// For %lld.
inline long long whole(int64_t value) { return value; }

__attribute__((format(printf, 1, 2))) std::string text(const char* format, ...);
std::string quoted(const char* plain);
std::string describe(Call);

// Gives each API call in the source a small number.
class Calls {
public:
    uint16_t number(const Call& call) {
        for (const uint16_t index : by_line_[call.site.line % kBuckets]) {
            const Call& known = calls_[index];
            if (known.site.line == call.site.line && known.site.file == call.site.file && known.name == call.name)
                return index;
        }
        return add(call);
    }
    Call operator[](uint16_t index) const { return calls_[index]; }

private:
    uint16_t add(Call);

    static constexpr int kBuckets = 256;
    std::vector<uint16_t> by_line_[kBuckets];
    std::vector<Call> calls_;
};

class Report {
public:
    // A fault in a loop is reported once for each pair of lines.
    bool has(const char* kind, Site site, Site other) const;
    bool is_new(const char* kind, Site site, Site other = {});
    void add(const char* kind, Site site, const std::string& message);
    // The message goes on from "<call> at <file>:<line> ".
    __attribute__((format(printf, 4, 5))) void find(const char* kind, Call call, const char* format, ...);
    __attribute__((format(printf, 4, 5))) void warn(const char* kind, Call call, const char* format, ...);
    // With a timeline: one copy to GM, and the UB that one line of the first block takes.
    void store(int64_t core, int64_t address, int64_t bytes, int64_t count, int64_t pitch, int line);
    void buffer(int64_t bytes, Site site);
    void write(const std::string& object);

    std::string lines;
    FILE* file = nullptr;

private:
    void note(const char* key, const char* kind, Site site, const std::string& message);

    struct Seen {
        const char* kind;
        Site site, other;
    };
    std::vector<Seen> seen_;
};

}  // namespace bn3dlab::emu
