// Where a launch's time went, by pipe and by line of the source.
#pragma once
#include <charconv>
#include <map>

#include "record.h"

namespace bn3dlab::emu {

// Times leave in microseconds, written as whole picoseconds with "e-6": a decimal point would depend on the locale.
class Ledger {
public:
    struct Line {
        int64_t instructions = 0, bytes = 0;
        double busy = 0;
        int64_t runs = 0;
        double moved = 0;  // with what rounding and straddling add
    };

    Ledger(const Chip& chip, const Calls& calls, int64_t cores, bool timeline)
        : chip_(chip), calls_(calls), cores_(double(cores)), timeline_(timeline) {}

    Line& line(int pipe, uint16_t call) {
        if (lines_[pipe].size() <= call) lines_[pipe].resize(call + 1);
        return lines_[pipe][call];
    }

    // `on_pipe` is kPipes for the other cores.
    void wait(int pipe, uint16_t at, int on_pipe, uint16_t on, double cycles) {
        if (cycles > 0) waits_[uint64_t(pipe) << 48 | uint64_t(at) << 32 | on_pipe << 16 | on] += cycles;
    }

    void span(size_t core, int pipe, uint16_t call, double start, double end) {
        if (!timeline_) return;
        const Site site = calls_[call].site;
        // There may be millions, and printf is slow.
        const auto add = [&](const char* before, long long number) {
            char digits[20];
            spans_.append(before).append(digits, std::to_chars(digits, std::end(digits), number).ptr - digits);
        };
        add(spans_.empty() ? R"({"core":)" : R"(,{"core":)", core);
        spans_.append(R"(,"pipe":")").append(kPipeNames[pipe]);
        add(R"(","start_us":)", picoseconds(start));
        add(R"(e-6,"end_us":)", picoseconds(end));
        spans_.append(R"(e-6,"name":)").append(quoted(calls_[call].name));
        add(R"(,"line":)", *site.file == kCodeMark ? 0 : site.line);
        spans_ += '}';
    }

    long long picoseconds(double cycles) const { return __builtin_llround(cycles / chip_.clock_mhz * 1e6); }

    // Members of a JSON object.
    std::string members() const {
        std::string pipes, lines, waits;
        for (int pipe = 0; pipe < kPipes; ++pipe) {
            Line total;
            for (size_t call = 0; call < lines_[pipe].size(); ++call) {
                const Line& line = lines_[pipe][call];
                if (!line.instructions && !line.busy) continue;
                total = {total.instructions + line.instructions, total.bytes + line.bytes, total.busy + line.busy};
                lines += text(R"(,{%s,"pipe":"%s","site":%s,"runs":%lld,"moved":%.0f})", use(line).c_str(),
                              kPipeNames[pipe], site(call).c_str(), whole(line.runs), line.moved);
            }
            pipes += text(R"(,"%s":{%s})", kPipeNames[pipe], use(total).c_str());
        }
        for (const auto& [key, cycles] : waits_) {
            const uint16_t on_pipe = uint16_t(key >> 16);
            waits += text(R"(,{"pipe":"%s","at":%s,"on_pipe":"%s","on":%s,"time_us":%llde-6})", kPipeNames[key >> 48],
                          site(key >> 32).c_str(), on_pipe == kPipes ? "cores" : kPipeNames[on_pipe], site(key).c_str(),
                          picoseconds(cycles / cores_));
        }
        return "\"pipes\":{" + pipes.erase(0, 1) + "},\"lines\":[" + lines.erase(0, 1) + "],\"waits\":[" +
               waits.erase(0, 1) + "],\"spans\":[" + spans_ + "]";
    }

private:
    std::string use(const Line& line) const {
        return text(R"("instructions":%lld,"bytes":%lld,"busy_us":%llde-6)", whole(line.instructions),
                    whole(line.bytes), picoseconds(line.busy / cores_));
    }

    std::string site(uint64_t number) const {
        const Call call = calls_[uint16_t(number)];
        return text(R"({"name":%s,"file":%s,"line":%d})", quoted(call.name).c_str(), quoted(call.site.file).c_str(),
                    call.site.line);
    }

    const Chip& chip_;
    const Calls& calls_;
    const double cores_;
    const bool timeline_;
    std::vector<Line> lines_[kPipes];
    std::map<uint64_t, double> waits_;
    std::string spans_;
};

}  // namespace bn3dlab::emu
