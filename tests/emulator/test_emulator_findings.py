import ctypes
import functools
import re
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

from bn3dlab import emulator

TWINS = ROOT / "tests/programs/twins.asc"
KINDS = {
    "race": "load_to_compute compute_to_store reuse_after_compute through_a_third_pipe copies_in_flight through_gm "
    "two_cores shared_sum reload function_to_scalar scalar_to_function tail_into_copy tail_in_a_long_loop",
    "out-of-bounds": "gm_overrun wild_offset ub_overrun store_overrun gather_overrun",
    "uninitialised": "unwritten_tail arbitrary_padding load_overrun unwritten_scalar unwritten_input "
    "kept_remainder unzeroed_sum",
    "misaligned": "copy_misaligned register_misaligned",
    "capacity": "ub_full too_many_buffers too_many_queued queue_depth",
    "flag": "hanging_wait unconsumed_set second_set never_freed empty_queue",
    "api-limit": "too_many_runs too_many_repeats partial_overlap overlap_in_a_repeat overlapping_copy select_mode "
    "atomic_type rounded_down",
}
KIND_OF = {name: kind for kind, names in KINDS.items() for name in names.split()}


def marked(arrow, name):
    pattern = re.compile(rf"// .*{arrow}( \w+)* {name}\b")
    return [number for number, line in enumerate(TWINS.read_text().splitlines(), 1) if pattern.search(line)]


def assert_found(result, name, kind):
    assert result.exit_code == 0
    assert [(found.kind, found.file, found.line) for found in result.findings] == [
        (kind, str(TWINS), *marked("<-", name))
    ], result.findings
    for line in marked("<-", name) + marked("<=", name):
        assert re.search(rf"{re.escape(str(TWINS))}:{line}\b", result.findings[0].message)


@pytest.mark.parametrize("name", KIND_OF)
def test_a_fault_gives_one_finding_that_names_both_parties(name):
    assert_found(emulator.emulate(TWINS, arguments=[name, "faulty"]), name, KIND_OF[name])


def test_the_corrected_twins_give_none():
    names = re.findall(r"^TWIN\((\w+)", TWINS.read_text(), re.MULTILINE)
    assert {*names} == {*KIND_OF, "auto_sync"}
    result = emulator.emulate(TWINS, arguments=[word for name in names for word in (name, "fixed")])
    assert (result.exit_code, result.findings, len(result.launches)) == (0, [], len(names))


def test_a_lost_tail_is_pointed_out_and_output_survives_a_crash(tmp_path):
    (tmp_path / "tail.asc").write_text(
        """#include <stdlib.h>
        #include "acl/acl.h"
        #include "kernel_operator.h"
        int main() {
            float *y, host[64];
            aclrtMalloc((void**)&y, 256, ACL_MEM_MALLOC_HUGE_FIRST);
            aclrtMemset(y, 256, 0, 224);
            aclrtMemcpy(host, 256, y, 224, ACL_MEMCPY_DEVICE_TO_HOST);
            aclrtMemcpy(host, 256, y, 256, ACL_MEMCPY_DEVICE_TO_HOST);
            puts("so far");
            abort();
        }"""
    )
    result = emulator.emulate("tail.asc")
    assert (result.stdout, result.passed) == ("so far\n", False)
    assert re.findall(r"tail.asc:(\d+) reads bytes (\d+) to (\d+)", result.stderr) == [("9", "224", "256")]


def test_auto_sync_orders_a_scalar_read_unless_it_is_off():
    assert emulator.emulate(TWINS, arguments=["auto_sync", "faulty"]).passed
    assert emulator.emulate(TWINS, arguments=["auto_sync", "fixed"], auto_sync=False).passed
    assert_found(emulator.emulate(TWINS, arguments=["auto_sync", "faulty"], auto_sync=False), "auto_sync", "race")


@pytest.mark.parametrize(
    ("faulty", "fixed", "kind", "words"),
    [
        ("no_barrier", "barrier", "race", "They need PipeBarrier<PIPE_V>"),
        ("9_inputs", "8_inputs", "capacity", "all 8 event ids of V_MTE2"),
        ("9_inputs", "9_released", "capacity", "FreeAllEvent"),
        ("over_192k", "192k", "capacity", "196608 are available"),
        ("still_queued", "dequeued", "flag", "no wait since EnQue"),
    ],
)
def test_the_910b_has_stricter_rules(faulty, fixed, kind, words):
    play = functools.partial(emulator.emulate, ROOT / "tests/programs/chips.asc", auto_sync=False)
    (found,) = play(arguments=[faulty], chip="ascend910b").findings
    assert (found.kind, words in found.message) == (kind, True)
    assert play(arguments=[fixed], chip="ascend910b").passed
    assert play(arguments=[faulty], chip="ascend950").passed


LOAD, COMPUTE, STORE = range(3)
# The pipes that each further step of schedule.asc waits for, and those that it holds back.
SYNCS = [([a], [b]) for a in range(3) for b in range(3) if a != b]
SYNCS += [([LOAD], [LOAD]), ([STORE], [STORE]), (range(3), range(3))]
works = st.tuples(st.integers(0, 2), st.integers(0, 5), st.integers(1, 3))
syncs = st.tuples(st.integers(3, 2 + len(SYNCS)), st.just(0), st.just(0))


@functools.cache
def schedule():
    return ctypes.CDLL(emulator.library(ROOT / "tests/programs/schedule.asc", {})).schedule


def kinds_found(steps, dealt):
    numbers = (ctypes.c_int * sum(map(len, steps)))(*(number for step in steps for number in step))
    play, memory = schedule(), [emulator.Region("memory", 4096, 2048, True)]
    result = emulator.run(lambda: play(ctypes.c_void_p(4096), numbers, len(steps), dealt), memory, values=False)
    return {finding.kind for finding in result.findings}


def overlap(a, b):
    return a[1] < b[1] + b[2] and b[1] < a[1] + a[2]


@settings(max_examples=300)
@given(st.lists(works | syncs, min_size=1, max_size=8))
def test_a_race_is_found_exactly_when_no_path_orders_a_conflict(steps):
    issued, complete, racy = [set(), set(), set()], [set(), set(), set()], False
    for index, step in enumerate(steps):
        if step[0] > STORE:
            sources, targets = SYNCS[step[0] - 3]
            done = set().union(*(issued[pipe] | complete[pipe] for pipe in sources))
            for pipe in targets:
                complete[pipe] |= done
            continue
        # Any two overlapping steps conflict: in UB, or for two stores in GM. Only V keeps its own order.
        unordered = set().union(*issued) - complete[step[0]] - (issued[COMPUTE] if step[0] == COMPUTE else set())
        racy |= any(overlap(steps[other], step) for other in unordered)
        issued[step[0]].add(index)
    assert kinds_found(steps, False) == ({"race"} if racy else set())


copies = st.tuples(
    st.sampled_from([LOAD, STORE]), st.integers(0, 20), st.integers(1, 3), st.integers(1, 4), st.integers(0, 6)
)


@settings(max_examples=400)
@given(st.lists(copies, min_size=1, max_size=4))
def test_cores_race_exactly_when_they_share_gm_and_one_writes(steps):
    def blocks(_, start, length, runs, gap):
        return {start + run * (length + gap) + at for run in range(runs) for at in range(length)}

    racy = any(blocks(*a) & blocks(*b) and STORE in (a[0], b[0]) for a, b in combinations(steps, 2))
    assert kinds_found(steps, True) == ({"race"} if racy else set())
