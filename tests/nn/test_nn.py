"""The modules, against torch's own layers in float64."""

import copy
import inspect
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from support import BN, cli, cli_json, need, python
from torch import nn

import bn3dlab
from bn3dlab.nn import BatchNorm3d, NormMultiplyDropout, capture, convert_batchnorm, revert_batchnorm

LAST, PLAIN = torch.channels_last_3d, torch.contiguous_format
each_format = pytest.mark.parametrize("memory_format", [PLAIN, LAST])
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_near(ours, right, dtype=torch.float32):
    assert (ours.double() - right).abs().max() <= TOLERANCE[dtype] * right.abs().max()


def shuffled(layer):
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, 0.5, 2)
    return layer


def gradients(layer, inputs, grads):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = layer(*inputs)
    return [output, *torch.autograd.grad(output, [*inputs, *layer.parameters()], grads)]


def network(**options):
    layers = [nn.Conv3d(2, 5, 3, bias=False), nn.BatchNorm3d(5, **options), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Conv3d(5, 4, 1, bias=False), nn.BatchNorm3d(4, **options), nn.Tanh())


def test_torchs_arguments_and_state_dict():
    ours, theirs = (inspect.signature(kind).parameters.values() for kind in (BatchNorm3d, nn.BatchNorm3d))
    assert [(p.name, p.default) for p in ours][: len(theirs)] == [(p.name, p.default) for p in theirs]
    layer = pickle.loads(pickle.dumps(BatchNorm3d(3, arithmetic="chain")))
    layer.load_state_dict(shuffled(nn.BatchNorm3d(3)).state_dict())
    assert layer.arithmetic == "chain" and layer.weight.ne(1).all()
    with pytest.raises(ValueError, match="backend"):
        BatchNorm3d(3, backend="gpu")


@each_format
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}, {"bias": False, "eps": 0.1}]
)
def test_training_follows_torchs_float64(options, memory_format):
    model = network(**options).to(memory_format=memory_format)
    right = copy.deepcopy(model).double()
    optimisers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in (model, right)]
    assert convert_batchnorm(model) is model and type(model[1]) is type(model[4]) is BatchNorm3d
    for _ in range(5):
        x, target = torch.randn(3, 2, 5, 6, 7).contiguous(memory_format=memory_format), torch.randn(3, 4, 3, 4, 5)
        for each, optimiser, dtype in zip((model, right), optimisers, (torch.float32, torch.float64), strict=True):
            optimiser.zero_grad()
            (each(x.to(dtype)) - target).square().mean().backward()
            optimiser.step()
        for ours, theirs in zip(model.parameters(), right.parameters(), strict=True):
            assert_near(ours.grad, theirs.grad)
        torch.testing.assert_close(model.state_dict(), right.state_dict(), check_dtype=False, rtol=1e-5, atol=1e-6)
    assert_near(model.eval()(x), right.eval()(x.double()))


@each_format
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("backend", "arithmetic"), [("auto", "folded"), ("sim", "chain")])
def test_each_dtype_keeps_its_format_and_saves_no_more_than_torch(dtype, memory_format, backend, arithmetic):
    x, grads = (torch.randn(2, 2, 12, 3, 4, 5) + 1).to(dtype)
    x = x.contiguous(memory_format=memory_format)
    layer, right, saved = shuffled(BatchNorm3d(12, backend=backend, arithmetic=arithmetic)), nn.BatchNorm3d(12), []
    right.load_state_dict(layer.state_dict())
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ours = gradients(layer, [x], grads)
        kept, saved[:] = list(saved), []
        copy.deepcopy(right)(x)
    assert x.data_ptr() in [t.data_ptr() for t in kept]
    assert sum(t.nbytes for t in kept) <= sum(t.nbytes for t in saved)
    assert ours[0].stride() == ours[1].stride() == x.stride() and ours[0].dtype == dtype
    for a, b in zip(ours, gradients(right.double(), [x.double()], grads.double()), strict=True):
        assert_near(a, b, a.dtype)


@pytest.mark.parametrize("backend", ["cpu", "sim"])
def test_a_large_mean(backend):
    x, layer = torch.randn(4, 3, 8, 8, 8) + 1e4, BatchNorm3d(3, momentum=1.0, backend=backend)
    y = layer(x)
    assert_near(layer.running_var, x.double().var((0, 2, 3, 4)))
    assert (y.std((0, 2, 3, 4)) - 1).abs().max() < 1e-3


@pytest.mark.parametrize(
    "view", [lambda x: x[:, :, ::2], lambda x: x.transpose(2, 4), lambda x: x[:1].expand(3, -1, -1, -1, -1)]
)
@each_format
def test_views_and_a_broadcast_gradient(view, memory_format):
    x = view(torch.randn(2, 3, 4, 5, 6).contiguous(memory_format=memory_format))
    grads = torch.randn(x.shape[-1]).expand(x.shape)
    right = gradients(nn.BatchNorm3d(3).double(), [x.double()], grads.double())
    for a, b in zip(gradients(BatchNorm3d(3), [x], grads), right, strict=True):
        assert_near(a, b)


def test_autocast_and_a_half_model():
    x, model = torch.randn(3, 2, 5, 6, 7), network()
    ours = convert_batchnorm(copy.deepcopy(model))
    with torch.autocast("cpu", torch.bfloat16):
        y, right = ours(x), model(x)
    y.float().square().sum().backward()
    assert (y.dtype, ours[1].weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_near(y, right.double(), torch.bfloat16)
    half, x = BatchNorm3d(2, momentum=None, dtype=torch.float16), x.half() + 1
    assert gradients(half, [x], x)[2].dtype == torch.float16
    assert_near(half.running_mean, x.double().mean((0, 2, 3, 4)), torch.float16)


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (1, 3, 1, 1, 1), (2, 4, 1, 2, 3)])
def test_bad_input_gets_torchs_error(shape):
    with pytest.raises((ValueError, RuntimeError)) as theirs:
        nn.BatchNorm3d(3)(torch.ones(shape))
    with pytest.raises(theirs.type) as ours:
        BatchNorm3d(3)(torch.ones(shape))
    assert str(ours.value) == str(theirs.value)


def test_what_has_no_kernel_goes_to_torch_unless_a_back_end_was_named():
    x = torch.randn(2, 3, 2, 2, 2, dtype=torch.float64)
    assert torch.equal(BatchNorm3d(3).double()(x), nn.BatchNorm3d(3).double()(x))
    assert BatchNorm3d(3)(x.float()[:0]).shape == (0, 3, 2, 2, 2)
    layers = [kind(3, track_running_stats=False) for kind in (BatchNorm3d, nn.BatchNorm3d)]
    assert torch.equal(*(torch.func.grad(lambda v, f=f: f(v).pow(3).sum())(x.float()) for f in layers))
    with pytest.raises(ValueError, match="float64"):
        BatchNorm3d(3, backend="cpu").double()(x)
    with pytest.raises(ValueError, match="weight has shape"):
        torch.ops.bn3dlab.batch_norm(x.float(), torch.ones(2), None, 1e-5, "auto", "folded")


class Plain(nn.LayerNorm):
    """NormMultiplyDropout in torch's operators."""

    def __init__(self, like):
        super().__init__(like.normalized_shape, dtype=torch.float64)
        self.load_state_dict(like.state_dict())
        self.dropout = nn.Dropout(like.dropout_ratio)

    def forward(self, x, u):
        return self.dropout(u * super().forward(x))


@pytest.mark.parametrize("backend", ["auto", "sim"])
@pytest.mark.parametrize(("dtype", "ratio"), [(torch.float32, 0.3), (torch.bfloat16, 0.0), (torch.float16, 1.0)])
def test_norm_follows_torchs_seed_and_modes(dtype, ratio, backend):
    x, u, grads = torch.randn(3, 2, 5, 24).to(dtype)
    layer = shuffled(NormMultiplyDropout(24, dropout_ratio=ratio, backend=backend))
    for training in (True, False):
        torch.manual_seed(5)
        ours = gradients(layer.train(training), [x, u], grads)
        torch.manual_seed(5)
        right = gradients(Plain(layer).train(training), [x.double(), u.double()], grads.double())
        for a, b in zip(ours, right, strict=True):
            assert_near(a, b, dtype)
    assert torch.equal(layer.train()(x, u), layer(x, u)) == (ratio in (0, 1))
    with pytest.raises(ValueError, match="one shape"):
        layer(x, u[0])


def test_second_derivatives():
    def penalty(layer, inputs):
        torch.manual_seed(1)
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        (first,) = torch.autograd.grad(layer(*inputs).pow(3).sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(first.square().sum(), [*inputs, layer.weight])

    x, u = torch.randn(2, 2, 3, 2, 2, 8)
    norm = NormMultiplyDropout(8, dropout_ratio=0.2)
    for ours, theirs, inputs in (BatchNorm3d(3), nn.BatchNorm3d(3).double(), [x]), (norm, Plain(norm), [x, u]):
        for a, b in zip(penalty(ours, inputs), penalty(theirs, [t.double() for t in inputs]), strict=True):
            assert_near(a, b)


@pytest.mark.parametrize(("backend", "memory_format"), [("auto", PLAIN), ("auto", LAST), ("sim", LAST)])
def test_opcheck(backend, memory_format):
    def leaves(*shapes):
        return [torch.rand(shape).requires_grad_() for shape in shapes]

    ops, settings = torch.ops.bn3dlab, (1e-5, backend, "folded")
    x = torch.randn(2, 3, 4, 5, 8).contiguous(memory_format=memory_format)
    torch.library.opcheck(ops.batch_norm, (x.clone().requires_grad_(), *leaves(3, 3), *settings))
    torch.library.opcheck(ops.batch_norm_backward, (x + 1, x, None, torch.rand(3), torch.rand(3), *settings, True))
    inputs, settings = (x.clone().requires_grad_(), *leaves(x.shape, 8, 8)), (1e-5, 0.5, backend)
    torch.library.opcheck(ops.norm_multiply_dropout, (*inputs, x > 0, *settings))
    with torch.no_grad():
        saved = ops.norm_multiply_dropout(*inputs, x > 0, *settings)[1:]
    torch.library.opcheck(ops.norm_multiply_dropout_backward, (x + 1, *(t.detach() for t in inputs), *saved, *settings))


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.batch, self.norm = BatchNorm3d(3, momentum=None), NormMultiplyDropout(8, dropout_ratio=0.25)

    def forward(self, x):
        return self.norm(self.batch(x), x)


@pytest.mark.slow
def test_torch_compile_has_no_graph_break():
    need("Python.h")
    eager = shuffled(Both())
    model = copy.deepcopy(eager)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, options={"fallback_random": True})
    for batch in (2, 4):
        x, grads = torch.randn(2, batch, 3, 5, 6, 8)
        results = []
        for each in (compiled, eager):
            torch.manual_seed(batch)
            results.append(gradients(each, [x], grads))
        torch.testing.assert_close(*results)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


def test_torch_is_loaded_on_first_use_and_the_bits_do_not_depend_on_its_threads_or_flush_mode():
    code = """
        import sys, bn3dlab
        print("torch" in sys.modules, bn3dlab.nn.BatchNorm3d.__name__)
        import torch
        x, layer, results = torch.randn(4, 8, 16, 32, 32), bn3dlab.nn.BatchNorm3d(8), []
        torch.nn.init.constant_(layer.weight, 1e-40)
        for threads, flush in (2, True), (1, False), (3, False):
            torch.set_flush_denormal(flush)
            torch.set_num_threads(threads)
            results.append(layer(x).view(torch.int32))
        print(all(torch.equal(results[0], other) for other in results), bool(results[0].abs().max() > 0))
    """
    assert python(code) == "False BatchNorm3d\nTrue True"


@each_format
@pytest.mark.parametrize("convert", [convert_batchnorm, lambda model: model])
def test_captured_layers_go_to_check_and_tune(convert, memory_format):
    model, seen = convert(shuffled(network())).to(memory_format=memory_format), []
    model[0].register_full_backward_pre_hook(lambda _, grads: seen.append(grads[0]))
    x = torch.randn(3, 2, 5, 6, 7, requires_grad=True)
    with capture(model, "step", ["1", model[4]]) as captured:
        model(x).sum().backward()
    model(x).sum().backward()
    assert sorted(path.name for path in Path("step").iterdir()) == ["1.npz", "4.npz", "cases.csv"]

    dump, layout = np.load(captured.dumps["1"]), "NDHWC" if memory_format == LAST else "NCDHW"
    inputs = {name: dump[name] for name in bn3dlab.operators.find(BN).input_names}
    y = torch.from_numpy(bn3dlab.bn3d_training_reduce_grad(**inputs, epsilon=1e-5, layout=layout))
    assert_near(y.movedim(4, 1) if layout == "NDHWC" else y, seen[0].double())
    report = cli_json("check", BN, "--tensors", captured.dumps["1"])
    assert (report["passed"], report["layout"], report["epsilon"]) == (True, layout, 1e-5)
    cases = cli_json("tune", BN, "--cases", captured.cases, "--trials", 1)["cases"]
    assert (len(cases), cases[1]["shape"], cases[1]["arithmetic"]) == (2, list(dump["x"].shape), "folded")


def test_capture_loses_nothing_and_names_mistakes():
    model, x = network(), torch.randn(3, 2, 5, 6, 7)
    with capture(model, "step", "1") as captured:
        for _ in range(2):
            model(x).sum().backward()
    assert captured.dumps == {"1": Path("step/1.npz"), "1#2": Path("step/1-2.npz")}
    with pytest.warns(UserWarning, match="backward pass"), capture(model, "step"):
        model(x)
    with pytest.raises(ValueError, match="BatchNorm3d layer '2'"), capture(model, "step", ["2"]):
        pass
    np.savez("newer.npz", **{**np.load("step/1.npz"), "bn3dlab_dump_version": 2})
    assert "Upgrade" in cli("check", BN, "--tensors", "newer.npz").stderr


def test_bench_times_both_steps_beside_torch():
    report = cli_json("bench", "BatchNorm3d", "--shape", "2,4,4,8,8", "--dtype", "bf16", "--rounds", 1)
    assert report["speedups"].keys() == {"forward + backward", "backward"}
    assert [row["contender"] for row in report["rows"]] == ["bn3dlab", "torch"] * 4


def test_forward_mode_goes_to_torch_and_a_reverted_model_can_be_fused():
    x, tangent = torch.randn(2, 2, 3, 4, 4, 4)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, tangent)
        ours, right = (torch.autograd.forward_ad.unpack_dual(kind(3)(dual)) for kind in (BatchNorm3d, nn.BatchNorm3d))
    assert_near(ours.tangent, right.tangent.double())

    model = convert_batchnorm(nn.Sequential(nn.Conv3d(3, 3, 1), nn.BatchNorm3d(3)))
    model(x)
    right = model.eval()(x).double()
    assert_near(torch.ao.quantization.fuse_modules(revert_batchnorm(model), [["0", "1"]])(x), right)
