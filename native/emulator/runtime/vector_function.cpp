// The start and the end of a vector function, its barriers and its loops.
#include "vector_function.h"

namespace bn3dlab::emu {

inline void forget_stores(Core& c) {
    VectorFunction& function = c.function;
    c.stored.fill(std::exchange(function.stored_from, INT64_MAX), std::exchange(function.stored_to, 0), false);
}

void memory_barrier(Fence fence, Call call) {
    Core& c = begin_instruction(kBarrier, call);
    VectorFunction& function = c.function;
    function.graph.back().weight = fence.stores_before_loads * kStoresBeforeLoads |
                                   fence.loads_before_stores * kLoadsBeforeStores |
                                   fence.stores_before_stores * kStoresBeforeStores;
    if (fence.loads_before_stores) function.loads_fenced = function.last_load;
    if (fence.stores_before_stores) function.stores_fenced = function.last_store;
    if (!fence.stores_before_loads) return;
    forget_stores(c);
    function.loads_before_reload = function.last_load;
    function.stores_before_reload = function.last_store;
}

void begin_turn(int unrolled) {
    if (running && running->function.depth) add_node(running->function.graph, kTurn, 0, unrolled);
}

void end_loop() {
    if (!running || !running->function.depth) return;
    Graph& graph = running->function.graph;
    if (graph.size() && graph.back().unit != kLoopEnd) add_node(graph, kLoopEnd, 0);
}

void fold_into_next() { core().function.graph.back().unit = kFolded; }

bool enter_vector_function(Call call) {
    Core& c = core();
    if (c.passes_over(call)) return false;
    if (!c.function.depth++) c.function.call = call;
    return true;
}

void leave_vector_function() noexcept {
    Core& c = core();
    VectorFunction& function = c.function;
    if (--function.depth) return;
    for (uint32_t load = function.last_load - std::min(function.last_load - function.loads_before, 64u);
         load < function.last_load;)
        settle(c, ++load % 64);
    c.begin(kVectorPipe, function.call, false);
    for (const Use use : {Use::Read, Use::Write}) {
        auto& ranges = use == Use::Read ? function.reads : function.writes;
        for (const Range& range : ranges) {
            if (c.session.checked)
                c.record.touches.push_back({range.from, range.to, c.calls.number(range.call), use, false});
        }
        ranges.clear();
    }
    c.schedule_graph();
    c.record.work.form = VectorWork::kFunction;
    c.record.work.scheduled = std::exchange(function.cost, {});
    c.emit();
    forget_stores(c);
    function.stores.clear();
    function.loads_before = function.loads_fenced = function.loads_before_reload = function.last_load;
    function.stores_before = function.stores_fenced = function.stores_before_reload = function.last_store;
}

}  // namespace bn3dlab::emu
