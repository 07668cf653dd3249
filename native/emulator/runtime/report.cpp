// The text of reports.
#include "report.h"

#include <stdarg.h>
#include <string.h>

namespace bn3dlab::emu {

static std::string format_list(const char* format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    char line[256];
    const size_t length = vsnprintf(line, sizeof line, format, arguments);
    std::string result = length < sizeof line ? std::string(line, length) : std::string(length, ' ');
    if (length >= sizeof line) vsnprintf(result.data(), length + 1, format, again);
    va_end(again);
    return result;
}

std::string text(const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    std::string result = format_list(format, arguments);
    va_end(arguments);
    return result;
}

std::string quoted(const char* plain) {
    std::string result = "\"";
    for (; *plain; ++plain) {
        const unsigned char c = *plain;
        c < 32 || c == '"' || c == '\\' ? result += text("\\u%04x", c) : result += char(c);
    }
    return result + '"';
}

std::string describe(Call call) { return text("%s at %s:%d", call.name, call.site.file, call.site.line); }

uint16_t Calls::add(Call call) {
    by_line_[call.site.line % kBuckets].push_back(uint16_t(calls_.size()));
    calls_.push_back(call);
    return uint16_t(calls_.size() - 1);
}

bool Report::has(const char* kind, Site site, Site other) const {
    const auto same = [](Site a, Site b) { return a.line == b.line && (a.file == b.file || !strcmp(a.file, b.file)); };
    for (const Seen& seen : seen_) {
        if (same(seen.site, site) && same(seen.other, other) && !strcmp(seen.kind, kind)) return true;
    }
    return false;
}

bool Report::is_new(const char* kind, Site site, Site other) {
    if (has(kind, site, other)) return false;
    seen_.push_back({kind, site, other});
    return true;
}

void Report::note(const char* key, const char* kind, Site site, const std::string& message) {
    write(text(R"({"%s":{"kind":"%s","file":%s,"line":%d,"message":%s}})", key, kind, quoted(site.file).c_str(),
               site.line, quoted(message.c_str()).c_str()));
}

void Report::add(const char* kind, Site site, const std::string& message) { note("finding", kind, site, message); }

void Report::warn(const char* kind, Call call, const char* format, ...) {
    if (!is_new(kind, call.site)) return;
    va_list arguments;
    va_start(arguments, format);
    note("warning", kind, call.site, text("%s %s.", describe(call).c_str(), format_list(format, arguments).c_str()));
    va_end(arguments);
}

void Report::find(const char* kind, Call call, const char* format, ...) {
    if (!is_new(kind, call.site)) return;
    va_list arguments;
    va_start(arguments, format);
    add(kind, call.site, text("%s %s.", describe(call).c_str(), format_list(format, arguments).c_str()));
    va_end(arguments);
}

void Report::store(int64_t core, int64_t address, int64_t bytes, int64_t count, int64_t pitch, int line) {
    write(text(R"({"store":{"core":%lld,"address":%lld,"nbytes":%lld,"runs":%lld,"pitch":%lld,"line":%d}})",
               whole(core), whole(address), whole(bytes), whole(count), whole(pitch), line));
}

void Report::buffer(int64_t bytes, Site site) {
    write(
        text(R"({"buffer":{"file":%s,"line":%d,"nbytes":%lld}})", quoted(site.file).c_str(), site.line, whole(bytes)));
}

void Report::write(const std::string& object) {
    if (!file) {
        lines.append(object).push_back('\n');
    } else if (fputs(object.c_str(), file) >= 0 && fputc('\n', file) >= 0) {
        fflush(file);  // the program may crash next
    }
}

}  // namespace bn3dlab::emu
