"""A project's call stays valid at another shape."""

from types import SimpleNamespace

import numpy as np
import pytest

from bn3dlab.core.errors import InputError
from bn3dlab.operators import testcases
from bn3dlab.operators.testcases import Slot
from bn3dlab.projects import cases
from bn3dlab.projects.opdef import OpDef, Parameter, bind
from bn3dlab.projects.relations import Relations


def at(shape, attributes=(), **inputs):
    definition = OpDef("Op", tuple(Parameter(name, "required", (), ()) for name in inputs), (), (), ())
    row = testcases.Testcase("", [[slot] for slot in inputs.values()], [], dict(attributes), ())
    binding = bind(definition, Relations(definition, row, [row], ()).at(shape, {}, infers=False))
    return binding.draw(0, list(inputs)) | binding.attributes()


def test_a_scatter_keeps_its_indices_in_range_and_varies_their_count():
    known = {
        "x": Slot((50, 8), "fp32"),
        "updates": Slot((70, 8), "fp32"),
        "indices": Slot((70,), "int32", span=(0, 49)),
    }
    calls = [at((rows, 5), **known) for rows in (1, 7, 49, 300)]
    for call in calls:
        np.add.at(call["x"], call["indices"], call["updates"])  # raises on a bad index or shape
    assert len({call["indices"].size for call in calls}) > 2
    with pytest.raises(InputError):
        at((0, 5), **known)


@pytest.mark.parametrize("shape", [(30, 4), (2, 30, 4)])
def test_a_named_shape_keeps_indices_in_range(shape, monkeypatch):
    inputs = tuple(Parameter(name, "required", (), ()) for name in ("x", "target"))
    definition = OpDef("Loss", inputs, (), (), ())
    row = testcases.Testcase("", [[Slot((8, 100), "fp32")], [Slot((8,), "int64", span=(0, 99))]], [], {}, ())
    monkeypatch.setattr(cases, "with_outputs", lambda host, row, required: row)
    row = cases.like(SimpleNamespace(definition=lambda: definition), [row], (shape, None, None), {}, lambda _: {})
    target = bind(definition, row).draw(0, ["target"])["target"]
    assert target.shape == shape[:-1] and 0 < target.max() < shape[-1]


def test_sizes_in_attributes_follow_and_groups_stay_whole():
    known = {"x": Slot((4, 12, 10), "fp32"), "mean": Slot((4, 3), "fp32")}
    attributes = {"num_groups": 3, "normalized_shape": [10]}
    call = at((5, 6, 7), attributes, **known)
    assert (call["mean"].shape, call["normalized_shape"]) == ((5, 3), [7])
    with pytest.raises(InputError):
        at((5, 7, 7), attributes, **known)


def test_an_axis_stays_if_no_rule_explains_what_follows_it():
    pooled = {"x": Slot((2, 6, 17), "fp32"), "grad": Slot((2, 6, 5), "fp32")}
    assert at((9, 4, 17), **pooled)["grad"].shape == (9, 4, 5)
    with pytest.raises(InputError):
        at((2, 6, 40), **pooled)
