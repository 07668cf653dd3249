// A launch, and the one place where a core's records reach the checker and the cost model.
#include "cores.h"

namespace bn3dlab::emu {

void run_launch(Session& session, const Build& build, Call call, int64_t blocks, bool harness, void (*kernel)(void*),
                void* arguments) {
    Launch launch(session, build, blocks);
    launch.call = call;
    launch.calls.number(call);  // the first, which stands for a pipe that has run nothing
    launch.harness = harness;
    launch.kernel = kernel;
    launch.arguments = arguments;
    struct sigaction ours = {}, before;
    ours.sa_handler = on_division_by_zero;
    sigaction(SIGFPE, &ours, &before);
    run_blocks(launch);
    sigaction(SIGFPE, &before, nullptr);
    if (!session.checked) return;
    if (session.surveys) return launch.survey.finish(session.coverage);
    launch.sharing.sweep();
    session.report.write(launch.cost.finish(call));
}

Core::Core(Launch& owner, Hazards& checker)
    : launch(owner),
      hazards(checker),
      session(owner.session),
      report(session.report),
      values(session.values),
      surveys(session.surveys),
      blocks(owner.blocks),
      chip(owner.chip),
      calls(owner.calls) {
    stored.reset(physical_bytes(), false);
    function.load_of_block.resize((physical_bytes() + kVector) / kBlock + 1);
    function.store_of_block = function.load_of_block;
}

void Core::begin(Pipe pipe, const Call& call, bool on_tensors) {
    record.pipe = pipe;
    record.call = calls.number(call);
    record.on_tensors = on_tensors;
    record.touches.clear();
    record.traffic.clear();
    record.work = {};
    record.transfer = {};
}

void Core::touch(bool global, int64_t from, int64_t to, Use use) {
    if (from >= to || !session.checked) return;
    Touch& touch = record.touches.emplace_back();  // in place: the copy of a temporary would stall on its stores
    touch.from = from, touch.to = to, touch.call = record.call, touch.use = use, touch.global = global;
}

void Core::emit() {
    if (surveys) {
        if (!launch.survey.read(record, block.meetings)) abandon_block();
        return;
    }
    for (const Pipe pipe : hazards.read(record)) stall(pipe, record.pipe);  // what auto-sync adds comes first
    launch.cost.read(record);
}

Token Core::signal(Pipe pipe, const Call& call) {
    if (surveys) return {};
    return {hazards.signal(pipe), launch.cost.signal(block.index, pipe, call.name ? calls.number(call) : record.call)};
}

void Core::await(Pipe pipe, const Token& token, const Call& call) {
    if (surveys) return;
    launch.cost.await(block.index, pipe, call.name ? calls.number(call) : record.call, token.step);
    hazards.await(pipe, token.clock);
}

void Core::stall(Pipe from, Pipe to) {
    if (surveys) return;
    launch.cost.await(block.index, to, record.call, launch.cost.signal(block.index, from, record.call));
}

void Core::charge_queue(const Call& call) {
    if (!surveys) launch.cost.queue_call(block.index, calls.number(call));
}

// A vector function's own arithmetic runs beside its instructions, and the host may call a device function too.
void count_scalar_work(int block, int operations, int branches, int divisions) {
    constexpr int kBranch = 3, kDivision = 8;  // in operations. Nothing is published on either.
    Core* const c = running;
    if (!c || c->surveys || c->function.depth) return;
    const int weighted = operations + kBranch * branches + kDivision * divisions;
    if (c->threads) {
        c->threads->operations += weighted;
    } else {
        c->launch.cost.compute(c->block.index, block, weighted, operations + 2 * branches);
    }
}

void copy_tiling(int64_t bytes) {
    if (running) running->launch.cost.copy_tiling(bytes);
}

void Core::part_loops() { launch.cost.part_loops(block.index); }

void Core::schedule_graph() {
    function.cost += launch.cost.vectors.function(function.graph);
    function.graph.clear();
}

uint32_t Core::issued(Pipe pipe) const { return hazards.issued(pipe); }

void Core::order(Pipe from, Pipe to) { hazards.await(to, hazards.signal(from)); }

// Times a recorded launch: `us` gets the four figures of Schedule::Times. Returns false if it has another version.
extern "C" __attribute__((visibility("default"))) bool bn3dlab_emulator_replay(const char* row, const int64_t* numbers,
                                                                               double* us) {
    if (*numbers++ != kRecordingVersion) return false;
    Issued issued;
    exchange_numbers(issued, [&](int64_t) { return *numbers++; });
    const Chip chip(row);
    const Calls calls;
    MemoryModel memory(chip, issued.space);
    Ledger ledger(chip, calls, issued.cores(chip), false);
    const Schedule::Times times = Schedule(chip, issued, memory, ledger).run();
    for (const double cycles : {times.last, times.fixed, times.fetch, times.guessed}) *us++ = cycles / chip.clock_mhz;
    return true;
}

void finish_scalar_accesses() {
    Core& c = core();
    if (!c.surveys) c.order(kScalarPipe, kScalarPipe);  // every pipe knows what S has waited for
}

void flush_scalar_cache(const Global* line, Call call) {
    Core& c = core();
    c.begin(kScalarPipe, call);
    c.emit();
    line ? c.hazards.flush_line(address_of(line->base) + line->offset) : c.hazards.flush_cache();
}

}  // namespace bn3dlab::emu
