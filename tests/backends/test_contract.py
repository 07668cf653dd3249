"""One suite for all three back ends. `pytest -m npu` runs it on a card."""

import numpy as np
import pytest
import torch
from norm_support import assert_within_limits, inputs_for
from support import BN, DTYPES, LAYOUTS, assert_same_bits, chain, cli_json, units_off

import bn3dlab
from bn3dlab import bn3d_training_reduce_grad as reduce_grad

every_backend = pytest.mark.parametrize("backend", ["cpu", "sim", pytest.param("npu", marks=pytest.mark.npu)])
# Both tiling keys; one channel; long, short and tiny planes; narrow, odd and very wide C.
SHAPES = [(2, 3, 4, 5, 6), (1, 1, 1, 1, 77), (2, 5, 3, 40, 41), (3, 70, 1, 7, 7), (5, 2100, 1, 1, 3)]


@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("arithmetic", ["chain", "folded"])
def test_accuracy_and_the_same_bits_in_each_configuration(backend, dtype, arithmetic):
    for shape, layout in [(shape, layout) for shape in SHAPES for layout in LAYOUTS]:
        axes = shape if layout == "NCDHW" else (shape[0], *shape[2:], shape[1])
        inputs = bn3dlab.make_inputs(BN, shape=axes, dtype=dtype, layout=layout)
        options = {"layout": layout, "arithmetic": arithmetic, "backend": backend}
        y = reduce_grad(**inputs, **options)
        assert units_off(y, inputs, layout) <= 16
        if arithmetic == "chain" and backend != "npu":
            assert_same_bits(y, chain(inputs, layout))
        assert_same_bits(reduce_grad(**inputs, **options, config={"tile": 192, "pass1_max_c": 0}), y)


@every_backend
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_narrowing_rounds_ties_to_even_and_keeps_inf_and_nan(backend, dtype):
    grads = np.arange(2**16, dtype=np.uint16).view(DTYPES[dtype]).reshape(1, 1, 1, 1, -1)
    parameters = np.array([[0], [0], [1.5], [0], [1]], np.float32)
    with np.errstate(all="ignore"):
        expected = (grads.astype(np.float32) * np.float32(1.5)).astype(grads.dtype)
    # folded has no division, whose last bit a card may round either way.
    y = reduce_grad(grads, np.zeros_like(grads), *parameters, epsilon=1e-30, arithmetic="folded", backend=backend)
    np.testing.assert_array_equal(y.astype(np.float32), expected.astype(np.float32))


@every_backend
def test_strided_read_only_and_in_place(backend):
    inputs = bn3dlab.make_inputs(BN, shape=(2, 3, 4, 5, 6))
    expected = reduce_grad(**inputs, backend=backend)
    inputs["x"] = np.asfortranarray(inputs["x"])
    inputs["scale"].flags.writeable = False
    assert reduce_grad(**inputs, backend=backend, out=inputs["grads"]) is inputs["grads"]
    assert_same_bits(inputs["grads"], expected)


@every_backend
def test_a_sweep_says_where_its_times_come_from(backend):
    sweep = cli_json("tune", BN, "--shape", "2,8,4,16,16", "--backend", backend, "--trials", 3)
    assert (sweep["backend"], sweep["time_source"]) == (backend, "modelled" if backend == "sim" else "measured")
    assert [trial["status"] for trial in sweep["trials"]] == ["ok"] * 3
    assert sweep["best"]["time_us"] > 0
    assert (sweep["baseline"] is None) == (backend == "cpu")


@every_backend
@pytest.mark.parametrize(("dtype", "ratio", "merge"), [("fp32", 0.3, "ordered"), ("bf16", 0.0, "atomic")])
def test_the_second_operator(backend, dtype, ratio, merge):
    for shape in [(131, 72), (3, 1024)]:
        inputs = inputs_for(shape, dtype, ratio)
        results = bn3dlab.norm_multiply_dropout_backward(**inputs, dropout_ratio=ratio, merge=merge, backend=backend)
        assert_within_limits(results, inputs, ratio)


@pytest.mark.npu
class TestOnACard:
    @pytest.fixture
    def case(self):
        arrays = bn3dlab.make_inputs(BN, shape=(2, 3, 4, 5, 6))
        expected = torch.from_numpy(reduce_grad(**arrays, backend="npu"))
        return {name: torch.from_numpy(array).to("npu") for name, array in arrays.items()}, expected

    def test_a_call_follows_its_tensors(self, case):
        tensors, expected = case
        y = reduce_grad(**tensors)
        assert y.device.type == "npu" and torch.equal(y.cpu(), expected)
        with pytest.raises(ValueError, match="scale is on cpu"):
            reduce_grad(**{**tensors, "scale": tensors["scale"].cpu()})
        with pytest.raises(ValueError, match="needs them on the host"):
            reduce_grad(**tensors, backend="cpu")

    def test_each_launch_comes_after_the_operators_before_it(self, case):
        tensors, expected = case
        for power in range(1, 4):
            tensors["scale"].mul_(2)
            assert torch.equal(reduce_grad(**tensors).cpu(), expected * 2**power)

    def test_strided_tensors_and_overlap(self, case):
        tensors, expected = case
        tensors["x"] = tensors["x"].transpose(0, 4).contiguous().transpose(0, 4)
        out = torch.empty(6, 3, 4, 5, 2, device="npu").transpose(0, 4)
        assert torch.equal(reduce_grad(**tensors, out=out).cpu(), expected)
        buffer = torch.zeros(728, device="npu")
        with pytest.raises(ValueError, match="out partly overlaps x"):
            reduce_grad(**{**tensors, "x": buffer[:720].view(out.shape)}, out=buffer[8:].view(out.shape))

    def test_the_modules_operators_match_the_hosts(self):
        ops, (x, grads) = torch.ops.bn3dlab, torch.randn(2, 2, 3, 4, 5, 8)
        assert bn3dlab.nn.BatchNorm3d  # which registers them

        def both(x, grads, kept, weight):
            y, mean, variance = ops.batch_norm(x, None, None, 1e-5, "auto", "folded")
            output, *saved = ops.norm_multiply_dropout(x, y, weight, weight, kept, 1e-5, 0.5, "auto")
            return [
                output,
                *ops.batch_norm_backward(grads, x, None, mean, variance, 1e-5, "auto", "folded", True),
                *ops.norm_multiply_dropout_backward(grads, x, y, weight, weight, *saved, 1e-5, 0.5, "auto"),
            ]

        given = (x, grads, grads > 0, torch.rand(8))
        on_card = both(*(tensor.to("npu") for tensor in given))
        torch.testing.assert_close([tensor.cpu() for tensor in on_card], both(*given), rtol=1e-4, atol=1e-4)

    def test_auto_takes_the_card_and_bench_has_its_peers(self):
        options = ["--shape", "2,8,4,16,16", "--dtype", "fp32", "--layout", "NDHWC", "--trials", 2, "--rounds", 2]
        report = cli_json("bench", *options)
        rows = {row["contender"]: row for row in report["rows"]}
        assert (report["backend"], report["time_source"]) == ("npu", "measured")
        assert {"baseline rule", "torch_npu eager", "torch_npu whole backward", "roof"} < rows.keys()
        assert rows["bn3dlab"]["modelled_us"] > 0
