// Finds wrapped offsets, two writers and untouched ranges from addresses alone.
#include "survey.h"

#include "sharing.h"

namespace bn3dlab::emu {

// A step is one instruction. Once a launch has had these, each block only gets a start.
constexpr int64_t kMostSteps = 8 << 20, kStepsOfAllStarts = 1 << 18;
// A piece has to be kept and sorted, and that of a raw store may take a page of the host's memory.
constexpr int64_t kStepsOfPiece = 4, kStepsOfScalarPiece = 256;

Survey::Track& Survey::track_of(const Record& record, Use use) {
    if (tracks_.size() <= record.call) tracks_.resize(record.call + 1);
    for (Track& track : tracks_[record.call]) {
        if (track.owner->begin == record.transfer.allocation && track.use == use) return track;
    }
    return tracks_[record.call].emplace_back(Track{memory_.holding(record.transfer.allocation), use});
}

// A new pass over a tensor also goes back, but from the tensor's end, or not by just such a distance.
void Survey::advance(Progress& progress, int64_t at, const Track& track, uint16_t call, int32_t block) {
    const int64_t begin = track.owner->begin, due = progress.last + progress.step, lost = due - at;
    if (progress.step > 0 && lost > 0 && due < track.owner->end) {
        const bool offset_wraps = lost % (int64_t{1} << 32) == 0 && at - begin < lost;
        const bool counter_wraps = track.use == Use::Write && lost == progress.step << 16;
        if (offset_wraps || counter_wraps) {
            report_.find("overflow", calls_[call], "on core %d %s %s, where its steps lead to byte %lld: %s", block,
                         verb(track.use), place(memory_, true, at).c_str(), whole(due - begin),
                         offset_wraps ? "an offset has wrapped at 32 bits" : "a counter has wrapped at 16 bits");
        }
    }
    progress = {at, progress.last < 0 ? 0 : at - progress.last};
}

bool Survey::read(const Record& record, int32_t meetings) {
    int64_t steps = 1;
    Track* track = nullptr;
    for (const Touch& touch : record.touches) {
        reads_values_ |= record.pipe == kScalarPipe && touch.use != Use::Write;
        if (!touch.global) continue;
        if (!track) {
            track = &track_of(record, touch.use);
            if (std::exchange(track->block, record.core) != record.core) {
                track->progress = {};
                track->starts.emplace(record.core, touch.from);
            }
            advance(track->progress, touch.from, *track, record.call, record.core);
        }
        Piece* last = track->pieces.empty() ? nullptr : &track->pieces.back();
        if (last && last->block == record.core && last->meetings == meetings && touch.from >= last->from &&
            touch.from <= last->to) {
            last->to = std::max(last->to, touch.to);
        } else {
            track->pieces.push_back({touch.from, touch.to, record.core, meetings, record.call, touch.use});
            steps += record.pipe == kScalarPipe ? kStepsOfScalarPiece : kStepsOfPiece;
        }
    }
    steps_ += steps;
    steps_of_[record.core] += steps;
    return steps_ < kMostSteps || steps_of_[record.core] * blocks_ < kStepsOfAllStarts;
}

// Stores on either side of a wait for other cores are taken as ordered.
void Survey::find_two_writers(const std::vector<Piece>& sorted) {
    std::map<int32_t, const Piece*> furthest;  // by meetings
    for (const Piece& piece : sorted) {
        const Piece*& other = furthest[piece.meetings];
        if (other && other->to > piece.from && other->block != piece.block &&
            (piece.use == Use::Write || other->use == Use::Write) &&
            !report_.has("race", calls_[piece.call].site, {})) {
            report_.find("race", calls_[piece.call], "on core %d writes %s, which %s on core %d also writes",
                         piece.block, place(memory_, true, piece.from).c_str(), describe(calls_[other->call]).c_str(),
                         other->block);
        }
        if (!other || piece.to > other->to) other = &piece;
    }
}

void Survey::finish(Coverage& coverage) {
    std::vector<Piece> pieces[2];  // loads and stores
    for (size_t call = 0; call < tracks_.size(); ++call) {
        for (const Track& track : tracks_[call]) {
            Progress across_cores;
            for (const auto& [block, start] : track.starts) advance(across_cores, start, track, uint16_t(call), block);
            auto& alike = pieces[track.use != Use::Read];
            alike.insert(alike.end(), track.pieces.begin(), track.pieces.end());
        }
    }
    for (const bool stores : {false, true}) {
        std::vector<Piece>& all = pieces[stores];
        std::stable_sort(all.begin(), all.end(), [](const Piece& a, const Piece& b) { return a.from < b.from; });
        if (stores) find_two_writers(all);
        for (size_t next = 0; next < all.size() && finished == blocks_;) {
            Piece run = all[next++];
            const Allocation* owner = memory_.holding(run.from);
            for (; next < all.size() && all[next].from <= std::min(run.to, owner->end - 1); ++next)
                run.to = std::max(run.to, all[next].to);
            Covered& covered = coverage[{owner->begin, stores}];
            covered.bytes.write(run.from, run.to);
            covered.call = calls_[run.call];
        }
    }
    report_.write(text(R"({"survey":{"blocks":%lld,"finished":%lld,"steered":%s,"reads_values":%s,"simt":%s}})",
                       whole(blocks_), whole(finished), steered ? "true" : "false",
                       reads_values_ || met_threads ? "true" : "false", met_threads ? "true" : "false"));
}

void report_gaps(Report& report, Allocations& memory, Coverage& coverage) {
    for (const auto& [end, owner] : memory.by_end()) {
        for (const bool stores : {false, true}) {
            const Covered& covered = coverage[{owner.begin, stores}];
            int64_t first = end, missing = 0;
            covered.bytes.each_unwritten(owner.begin, end, [&](int64_t from, int64_t to) {
                first = std::min(first, from);
                missing += to - from;
            });
            if (!missing) continue;
            const Site site = covered.call.name ? covered.call.site : Site{"", 0};
            report.write(
                text(R"({"gap":{"region":%lld,"of_stores":%s,"first":%lld,"nbytes":%lld,"file":%s,"line":%d}})",
                     whole(owner.begin), stores ? "true" : "false", whole(first - owner.begin), whole(missing),
                     quoted(site.file).c_str(), site.line));
        }
    }
}

}  // namespace bn3dlab::emu
