// What the host has queued on streams and not waited for. It has all been done already, but on a card it need not be.
#pragma once
#include "core.h"

namespace bn3dlab::emu {

class Streams {
public:
    // The host's own, immediate access has no stream.
    void access(Report& report, const Allocation& owner, Interval bytes, bool write, const Stream* stream, Call call) {
        if (bytes.from >= bytes.to) return;
        Work* same = nullptr;
        for (Work& work : queued_) {
            if (work.owner != owner.begin) continue;
            if (stream && work.stream == *stream) {
                if (work.write == write) same = &work;
            } else if ((write || work.write) && bytes.from < work.bytes.to && work.bytes.from < bytes.to) {
                report.find("race", call,
                            "%s %s while %s may still %s it. They need aclrtSynchronizeStream between them",
                            write ? "writes" : "reads", owner.name.c_str(), describe(work.call).c_str(),
                            work.write ? "write" : "read");
            }
        }
        if (same) {
            same->bytes.include(bytes.from, bytes.to);
            same->call = call;
        } else if (stream) {
            queued_.push_back({*stream, owner.begin, bytes, write, call});
        }
    }

    // The bytes arrive only when the host waits, so that a program that reads them sooner sees the old ones.
    void deliver_later(Stream stream, void* target, const void* source, size_t bytes, Call call) {
        deliveries_.push_back({stream, static_cast<char*>(target), {static_cast<const char*>(source), bytes}, call});
    }

    // Later work on the stream sees them at once.
    void deliver_to(Stream stream, const void* source, size_t bytes) {
        for (const Delivery& delivery : deliveries_) {
            if (delivery.stream == stream && delivery.lies_in(source, bytes)) delivery.arrive();
        }
    }

    // With no stream, waits for them all.
    void synchronise(const Stream* stream) {
        drop(queued_, [&](const Work& work) { return !stream || work.stream == *stream; });
        drop(deliveries_, [&](const Delivery& delivery) {
            const bool due = !stream || delivery.stream == *stream;
            if (due) delivery.arrive();
            return due;
        });
    }

    void forget(int64_t owner) {
        drop(queued_, [&](const Work& work) { return work.owner == owner; });
    }

    // The host gives up this memory.
    void abandon(Report& report, const void* host, size_t bytes) {
        drop(deliveries_, [&](const Delivery& delivery) {
            if (!delivery.lies_in(host, bytes)) return false;
            report.find("race", delivery.call, "copies to the host, and no aclrtSynchronizeStream waits for it");
            return true;
        });
    }

private:
    struct Work {
        Stream stream;
        int64_t owner;
        Interval bytes;
        bool write;
        Call call;
    };

    struct Delivery {
        Stream stream;
        char* target;
        std::string bytes;
        Call call;

        void arrive() const { memcpy(target, bytes.data(), bytes.size()); }
        bool lies_in(const void* host, size_t size) const {
            const int64_t from = address_of(target) - address_of(host);
            return from < int64_t(size) && from + int64_t(bytes.size()) > 0;
        }
    };

    template <class T, class F>
    static void drop(std::vector<T>& items, F unwanted) {
        for (size_t i = 0; i < items.size();) unwanted(items[i]) ? void(items.erase(items.begin() + i)) : void(++i);
    }

    std::vector<Work> queued_;
    std::vector<Delivery> deliveries_;
};

}  // namespace bn3dlab::emu
