// Findings and launches, written as one JSON object a line for Python to read.
#pragma once
#include <stdarg.h>
#include <stdio.h>

#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "../include/emulator/abi.h"

namespace bn3dlab::emu {

inline constexpr const char* kPipeNames[kPipes] = {"S", "V", "MTE2", "MTE3"};

// Ends the current block, when going on would mean nothing. A finding has been made.
struct Stop {};

// For %lld.
inline long long whole(int64_t value) { return value; }

__attribute__((format(printf, 1, 2), noinline)) inline std::string text(const char* format, ...) {
    va_list arguments, again;
    va_start(arguments, format);
    va_copy(again, arguments);
    std::string result(vsnprintf(nullptr, 0, format, arguments), ' ');
    vsnprintf(result.data(), result.size() + 1, format, again);
    va_end(again);
    va_end(arguments);
    return result;
}

inline std::string quoted(const std::string& plain) {
    std::string result = "\"";
    for (unsigned char c : plain)
        result += c < 32 || c == '"' || c == '\\' ? text("\\u%04x", c) : std::string(1, char(c));
    return result + '"';
}

inline std::string describe(Call call) { return text("%s at %s:%d", call.name, call.site.file, call.site.line); }

// Gives each API call in the source a small number.
class Calls {
public:
    uint16_t number(Call call) {
        const auto [entry, added] =
            numbers_.try_emplace({call.site.line, call.site.file, call.name}, uint16_t(calls_.size()));
        if (added) calls_.push_back(call);
        return entry->second;
    }
    Call operator[](uint16_t index) const { return calls_[index]; }

private:
    std::map<std::tuple<int, const char*, const char*>, uint16_t> numbers_;
    std::vector<Call> calls_;
};

class Report {
public:
    // A fault in a loop is reported once for each pair of lines.
    bool is_new(const char* kind, Site site, Site other = {}) {
        return seen_.insert({site.line, other.line, site.file, other.file, kind}).second;
    }

    void add(const char* kind, Site site, const std::string& message) {
        write(text("{\"finding\":{\"kind\":\"%s\",\"file\":%s,\"line\":%d,\"message\":%s}}\n", kind,
                   quoted(site.file).c_str(), site.line, quoted(message).c_str()));
    }

    // The message goes on from "<call> at <file>:<line> ".
    __attribute__((noinline)) void find(const char* kind, Call call, const std::string& message) {
        if (is_new(kind, call.site)) add(kind, call.site, describe(call) + " " + message + ".");
    }

    // With a timeline: one copy to GM, and the UB that one line of the first block takes.
    void store(int64_t core, int64_t address, int64_t bytes, int64_t count, int64_t pitch, int line) {
        write(text("{\"store\":[%lld,%lld,%lld,%lld,%lld,%d]}\n", whole(core), whole(address), whole(bytes),
                   whole(count), whole(pitch), line));
    }
    void buffer(int64_t bytes, int line) { write(text("{\"buffer\":[%d,%lld]}\n", line, whole(bytes))); }

    void write(const std::string& line) {
        if (!file) {
            lines += line;
        } else if (fputs(line.c_str(), file) >= 0) {
            fflush(file);  // the program may crash next
        }
    }

    std::string lines;
    FILE* file = nullptr;

private:
    std::set<std::tuple<int, int, const char*, const char*, std::string>> seen_;
};

}  // namespace bn3dlab::emu
