"""What `prune` and `factorize` share: the copy, BatchNorm statistics and export."""

import copy
import weakref
from functools import partial, reduce
from pathlib import Path

import onnxruntime
import pytest
import torch
import zoo
from pruned import converted
from torch import nn
from torch.nn.utils import prune as torch_prune

from wolfling.compress import factorize, prune, shrink


@pytest.fixture(
    params=[partial(prune, sparsity=0.9, refit=False), partial(factorize, rank=4)],
    ids=["prune", "factorize"],
)
def compress(request):
    return request.param


@pytest.fixture
def normalized():
    layers = nn.Dropout(0.5), nn.Conv2d(8, 24, 3), nn.BatchNorm2d(24), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(24 * 9, 10))


def test_the_original_is_left_alone(build, compress):
    model, inputs = build()
    outputs, before = model(inputs), copy.deepcopy(model.state_dict())
    random_state = torch.get_rng_state()
    smaller = compress(model, data=[inputs])
    assert not torch.allclose(smaller(inputs), outputs)
    for p in smaller.parameters():
        p.detach().zero_()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(model(inputs), outputs)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not any(layer.training for layer in smaller.modules())


def moments(features):
    return torch.var_mean(features.detach(), (0, 2, 3))


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x, None), lambda x: {"input": x}])
def test_a_norms_outputs_keep_their_mean_and_variance_on_the_data(normalized, compress, wrap):
    normalized(torch.randn(4, 8, 5, 5) + 9)
    inputs = 3 * torch.randn(400, 8, 5, 5) + 1
    smaller = compress(normalized, data=map(wrap, inputs.split(150)))
    assert all(layer.training for layer in smaller.modules())
    found, expected = (moments(model.eval()[:3](inputs)) for model in (smaller, normalized))
    torch.testing.assert_close(found, expected, rtol=0.02, atol=1e-4)


@pytest.mark.parametrize("batch", [1, 4])
def test_a_few_unusual_inputs_do_not_spoil_a_model_that_hardly_changed(batch):
    model, example = zoo.build("mobilenet")
    data = (2 * example + 1).split(batch)
    unchanged = prune(model, 0, data=data)
    torch.testing.assert_close(unchanged.state_dict(), model.state_dict(), rtol=0, atol=0)
    found, expected = prune(model, 0.001, data=data)(example), model(example)
    assert 0 < torch.dist(found, expected) < 1e-3 * expected.norm()


def test_data_leaves_no_trace_in_a_streaming_layer(compress):
    model = nn.Sequential(zoo.Streaming(24, 24), nn.BatchNorm1d(5))
    assert not compress(model, data=[torch.randn(4, 5, 24)])[0].past.any()


def test_gains_and_biases_are_left_alone_whatever_their_shape(compress):
    model, example = zoo.build("wide_norm")
    model.A_log = nn.Parameter(torch.arange(1.0, 17).log().repeat(128, 1))
    smaller = compress(model)
    assert not torch.allclose(smaller(example), model(example))
    assert torch.equal(smaller.A_log, model.A_log)
    torch.testing.assert_close(smaller[1].state_dict(), model[1].state_dict(), rtol=0, atol=0)


def test_data_must_hold_batches(normalized, compress):
    with pytest.raises(ValueError, match="no batches"):
        compress(normalized, data=[])
    with pytest.raises(TypeError, match="must be batches"):
        compress(normalized, data=torch.randn(4, 8, 5, 5))


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_weight_that_is_not_finite_is_named(normalized, compress, value):
    normalized[5].weight.data[3, 4] = value
    with pytest.raises(ValueError, match=r"5\.weight holds NaN or infinite"):
        compress(normalized)


def test_a_parametrized_layer_is_refused_unless_excluded(normalized, compress):
    layer = nn.utils.parametrizations.weight_norm(normalized[1])
    with pytest.raises(ValueError, match="remove_parametrizations"):
        compress(normalized)
    assert torch.equal(compress(normalized, exclude=[layer])[1].weight, layer.weight)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("wrap", "remedy"),
    [
        (nn.utils.weight_norm, "remove_weight_norm"),
        (nn.utils.spectral_norm, "remove_spectral_norm"),
        (partial(torch_prune.l1_unstructured, name="weight", amount=0.1), "prune.remove"),
    ],
)
@pytest.mark.parametrize("evaluated", [False, True])
def test_a_layer_whose_hook_computes_its_weight_is_refused_unless_excluded(
    compress, wrap, remedy, evaluated
):
    model, inputs = zoo.build("frozen")
    wrap(model[2])
    with torch.set_grad_enabled(not evaluated):
        model(inputs)
    with pytest.raises(ValueError, match=remedy):
        compress(model)
    hidden = torch.randn(3, 64)
    assert torch.equal(compress(model, exclude="2")[2](hidden), model[2](hidden))


def compiled(model):
    model.forward = torch.compile(model.forward, backend="eager")


def closed_over(model):
    head = partial(lambda layer, x: layer(x), model[5])
    model.forward = lambda x, first=model[1]: head(model[2:5](first(x)))


def listed(model):
    model.plain = list(model)
    model.forward = lambda x: reduce(lambda x, layer: layer(x), model.plain, x)


@pytest.mark.parametrize("rewire", [compiled, closed_over, listed])
def test_the_copy_runs_its_own_weights(normalized, compress, rewire):
    inputs = torch.randn(4, 8, 5, 5)
    expected = compress(normalized.eval(), data=[inputs])(inputs)
    rewire(normalized)
    outputs, before = normalized(inputs), copy.deepcopy(normalized.state_dict())
    assert torch.equal(compress(normalized, data=[inputs])(inputs), expected)
    assert torch.equal(normalized(inputs), outputs)
    torch.testing.assert_close(normalized.state_dict(), before, rtol=0, atol=0)


def test_a_compiled_wrapper_runs_its_own_weights(compress):
    model, inputs = zoo.build("frozen")
    wrapper = torch.compile(model, backend="eager")
    wrapper(inputs)
    assert torch.equal(compress(wrapper)(inputs), compress(model)(inputs))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("model.forward = lambda x: model[4](x)", "forward reaches the model through a global"),
        ("model[0].parent = weakref.ref(model)", "0.parent reaches the model"),
        ("model.alias = model[2].weight.detach().T", "alias shares its memory with 2.weight"),
    ],
)
def test_a_path_to_the_original_that_cannot_be_moved_is_refused(compress, statement, message):
    model, _ = zoo.build("frozen")
    exec(statement, {"model": model, "weakref": weakref})
    with pytest.raises(ValueError, match=message):
        compress(model)


class FrozenNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, x):
        return nn.functional.batch_norm(x, self.running_mean, self.running_var)


@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm2d,
        nn.SyncBatchNorm,
        FrozenNorm,
        partial(nn.InstanceNorm2d, track_running_stats=True),
    ],
)
def test_stale_statistics_are_refused_and_data_corrects_them(normalized, compress, norm):
    normalized[2] = norm(24)
    with pytest.raises(ValueError, match=r"may change what 2 receives.* Pass data="):
        compress(normalized)
    inputs = torch.randn(9, 8, 5, 5) + 3
    smaller = compress(normalized, data=inputs.split(4)).eval()
    found, expected = (moments(model.eval()[:3](inputs))[1] for model in (smaller, normalized))
    torch.testing.assert_close(found, expected)


def test_statistics_that_a_layer_keeps_of_its_own_products_are_refused(compress):
    class Fused(FrozenNorm):
        def forward(self, x):
            return super().forward(self.dense(x))

    model = Fused(50)
    model.dense = nn.Linear(50, 50)
    for data, message in ((None, "Pass data="), ([torch.randn(4, 50)], "cannot be recomputed")):
        with pytest.raises(ValueError, match=message):
            compress(nn.Sequential(model), data=data)


def test_no_data_is_needed_when_nothing_that_feeds_a_norm_changes(normalized, compress):
    assert not torch.equal(compress(normalized, exclude="1")[5].weight, normalized[5].weight)
    compress(nn.Sequential(nn.BatchNorm1d(50), nn.Linear(50, 50)))
    sparse = prune(normalized, 0.9, data=[torch.randn(4, 8, 5, 5)])
    assert torch.equal(prune(sparse, 0.9)[2].running_var, sparse[2].running_var)


def test_data_must_reach_every_norm_that_was_trained(normalized, compress):
    normalized[3].branch = nn.BatchNorm1d(3)
    data = [torch.randn(4, 8, 5, 5)]
    assert compress(normalized, data=data)[3].branch.running_var.tolist() == [1, 1, 1]
    normalized[3].branch(torch.randn(5, 3))
    with pytest.raises(ValueError, match=r"No batch in data reaches 3\.branch"):
        compress(normalized, data=data)


def test_batches_of_one_serve_but_one_example_does_not(compress):
    model, inputs = nn.Sequential(nn.Linear(50, 50), nn.BatchNorm1d(50)), torch.randn(9, 50)
    apart, together = (compress(model, data=inputs.split(size)) for size in (1, 9))
    torch.testing.assert_close(apart.state_dict(), together.state_dict())
    with pytest.raises(ValueError, match="more than one example"):
        compress(model, data=[inputs[:1]])


@pytest.mark.parametrize(
    ("make", "message"),
    [(partial(nn.LazyLinear, 50), "lazy"), (partial(nn.Linear, 50, 50, device="meta"), "meta")],
)
def test_a_model_without_weights_is_refused(compress, make, message):
    with pytest.raises(ValueError, match=message):
        compress(make())


def test_a_sparse_copy_is_refused(compress):
    model, example = zoo.build("frozen")
    fast = converted(model, example)
    for call in (compress, partial(shrink, example=example)):
        with pytest.raises(TypeError, match=r"wf\.to_dense"):
            call(fast)


def test_what_release_0_2_pickled_still_works():
    stored = torch.load(Path(__file__).parent / "files/pickled-0.2.0.pt", weights_only=False)
    x, found = stored["x"], stored["channels"]
    torch.testing.assert_close(stored["shrunk"](x), stored["shrunk(x)"])
    torch.testing.assert_close(stored["factorized"](stored["tokens"]), stored["factorized(tokens)"])
    assert stored["summary"].total.weights == 237
    small = shrink(prune(stored["wide"], 0.5, by=found, data=[x], min_size=0), x)
    assert torch.equal(small[0].weight, stored["shrunk"][0].weight)


def test_onnx_runtime_gives_the_same_outputs(normalized, tmp_path):
    inputs, path = torch.randn(4, 8, 5, 5), tmp_path / "model.onnx"
    smaller = prune(
        factorize(normalized, rank=6, data=[inputs]), 0.5, min_size=100, data=[inputs]
    ).eval()
    torch.onnx.export(smaller, (inputs,), path, input_names=["x"], dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    [outputs] = session.run(None, {"x": inputs.numpy()})
    torch.testing.assert_close(torch.from_numpy(outputs), smaller(inputs))
