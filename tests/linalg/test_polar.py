"""The polar routine and the spectral ball's oracle, against the SVD in float64."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import noise, parameters

import wolfling as wf
from wolfling.kernels.sequences import running
from wolfling.linalg import NewtonSchulz, in_kernel, in_torch, optimal_steps, orthogonalize

JORDAN = (3.4445, -4.7750, 2.0315)
SPECTRA = {
    "flat": lambda i: torch.ones_like(i),
    "rank one": lambda i: (i == 1).double(),
    "power law": lambda i: i**-2,
    "ill-conditioned": lambda i: 10 ** (-5 * i / len(i)),
    "spike": lambda i: (i == 1) + 4e-3,
}
every_spectrum = pytest.mark.parametrize("spectrum", SPECTRA)
# Direct steps, steps on the Gram matrix from either side, and products in strips.
every_path = pytest.mark.parametrize("shape", [(70, 80), (24, 300), (90, 20), (260, 400)])


@pytest.fixture(autouse=True, params=["kernel", "torch"])
def every_backend(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(in_kernel, "takes", lambda tensor: False)


def with_spectrum(shape, spectrum, seed=0):
    u, values, vt = torch.linalg.svd(noise(shape, seed, torch.float64), full_matrices=False)
    return ((u * SPECTRA[spectrum](torch.arange(1.0, len(values) + 1).double())) @ vt).float()


def polar_factor(matrix, method):
    return orthogonalize([matrix], method)[0]


def exact(matrix, steps):
    u, values, vt = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for a, b, c in steps:
        values = a * values + b * values**3 + c * values**5
    return (u * values) @ vt


def error(result, expected):
    return float((result - expected).norm() / expected.norm())


@every_path
@every_spectrum
def test_the_steps_act_on_the_singular_values(shape, spectrum):
    matrix, steps = with_spectrum(shape, spectrum), (JORDAN,) * 5
    assert error(polar_factor(matrix, NewtonSchulz(steps)), exact(matrix, steps)) < 2e-3


@pytest.mark.parametrize("spectrum", ["power law", "ill-conditioned", "spike"])
def test_many_steps_on_the_gram_matrix_do_not_diverge(spectrum):
    matrix = with_spectrum((24, 300), spectrum)
    values = torch.linalg.svdvals(polar_factor(matrix, NewtonSchulz((JORDAN,) * 20)))
    assert values.min() > 0.68
    assert values.max() < 1.14


def test_tensors_that_share_calls_get_their_own_results(monkeypatch):
    monkeypatch.setattr(in_torch, "BATCH_ENTRIES", 500)
    shapes = [(8, 30), (70, 80), (30, 8), (8, 2, 3, 3), (80, 70), (8, 8), (1, 5), (8, 30)]
    tensors = [10.0 ** (2 * i - 9) * noise(shape, i) for i, shape in enumerate(shapes)]
    tensors += [tensors[3].contiguous(memory_format=torch.channels_last), tensors[0].T]
    steps = (JORDAN,) * 5
    zero, *results = orthogonalize([torch.zeros(8, 9), *tensors], NewtonSchulz(steps))
    assert not zero.any()
    for tensor, result in zip(tensors, results, strict=True):
        assert error(result, exact(tensor.flatten(1), steps).view(tensor.shape)) < 1e-4
    assert results[-2].stride() == tensors[-2].stride()


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(shapes=st.lists(st.tuples(st.integers(1, 150), st.integers(1, 150)), min_size=1, max_size=4))
def test_any_shapes_give_the_same_bits_on_any_number_of_threads(shapes, monkeypatch):
    monkeypatch.setattr(running, "_WORTH_A_THREAD", 0)
    monkeypatch.setattr(running, "_WORTH_SPLITTING", 0)
    steps, results = (JORDAN,) * 5, []
    # NaN all around each matrix shows a read outside it.
    memories = [torch.full((rows * columns + 64,), torch.nan) for rows, columns in shapes]
    matrices = [m[32:-32].view(s).copy_(noise(s, 0)) for m, s in zip(memories, shapes, strict=True)]
    for threads in (3, 1) if in_kernel.takes(matrices[0]) else (1, 1):
        torch.set_num_threads(threads)
        results.append(orthogonalize(matrices, NewtonSchulz(steps)))
    for matrix, first, second in zip(matrices, *results, strict=True):
        assert first.equal(second)
        assert error(first, exact(matrix, steps)) < 1e-3


@pytest.mark.parametrize("groups", [1, 2])
def test_a_transposed_kernel_has_a_row_for_each_output(groups):
    kernel, steps = noise((6, 4, 3), 0), (JORDAN,) * 5
    (result,) = orthogonalize([kernel], NewtonSchulz(steps), transposed_groups=groups)

    def rows_of(x):
        return torch.stack([part[:, out].flatten() for part in x.chunk(groups) for out in range(4)])

    assert error(rows_of(result), exact(rows_of(kernel), steps)) < 1e-4


@pytest.mark.parametrize(("rows", "sizes"), [(12, [4, 4, 4]), (11, [4, 4, 3]), (4, [4])])
@pytest.mark.parametrize("columns", [3, 20])
def test_each_block_of_rows_has_its_own_factor(rows, sizes, columns):
    matrix, steps = noise((rows, columns), 0), (JORDAN,) * 5
    (result,) = orthogonalize([matrix], NewtonSchulz(steps), block_rows=5)
    assert error(result, torch.cat([exact(block, steps) for block in matrix.split(sizes)])) < 1e-4


@every_spectrum
def test_bfloat16_never_meets_steps_on_the_gram_matrix(spectrum, monkeypatch):
    monkeypatch.setattr(in_torch, "cpu_has_bfloat16", lambda: True)
    monkeypatch.setattr(in_torch, "BFLOAT16_SIDE", 16)
    matrix = with_spectrum((24, 70), spectrum)
    rough = polar_factor(matrix, NewtonSchulz((JORDAN,) * 5, rough=True))
    assert rough.equal(rough.bfloat16().float())
    assert torch.linalg.matrix_norm(rough, 2) < 1.25
    assert error((rough * matrix).sum(), (exact(matrix, (JORDAN,) * 5) * matrix).sum()) < 0.1


@pytest.mark.parametrize("shape", [(2, 3000), (70, 80)])
def test_a_matrix_too_large_to_square_gives_zero_and_a_nan_is_not_hidden(shape):
    matrix, method = 1e19 * noise(shape, 0), NewtonSchulz((JORDAN,) * 5)
    assert not polar_factor(matrix, method).any()
    matrix[0, 0] = torch.nan
    assert polar_factor(matrix, method).isnan().all()


def test_autocast_does_not_reach_the_products():
    matrix, method = with_spectrum((24, 300), "power law"), NewtonSchulz((JORDAN,) * 5)
    with torch.autocast("cpu"):
        inside = polar_factor(matrix, method)
    assert inside.equal(polar_factor(matrix, method))


def test_optimal_steps_narrow_the_interval_and_never_pass_one():
    values = torch.logspace(-3, 0, 10_000, dtype=torch.float64)
    for a, b, c in optimal_steps(1e-3, 8):
        values = a * values + b * values**3 + c * values**5
        assert values.max() <= 1 + 1e-12
    assert values.min() > 1 - 1e-6


@every_path
@every_spectrum
def test_the_oracle_has_its_stated_accuracy(shape, spectrum):
    ball, direction = wf.SpectralBall(radius=1), with_spectrum(shape, spectrum)
    u, values, vt = torch.linalg.svd(direction.double(), full_matrices=False)
    vertex = ball.lmo(-direction).double()
    assert torch.linalg.matrix_norm(vertex, 2) <= 1
    assert (u.T @ vertex @ vt.T).diagonal()[values >= 0.01 * values.norm()].min() > 0.985


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 2000)),
    offset=st.sampled_from([0, 1]),
    power=st.floats(-5, 0),
    seed=st.integers(0, 99),
)
def test_the_oracle_stays_inside_the_ball(shape, offset, power, seed):
    vertex = wf.SpectralBall(radius=1).lmo(offset + 10**power * noise(shape, seed))
    assert torch.linalg.matrix_norm(vertex.double(), 2) <= 1


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0.015), (torch.float64, 1e-6)])
def test_sfw_on_the_spectral_ball_is_scion(backend, dtype, tolerance):
    """Pethick et al. 2025: `d ← (1−α)·d + α·g` and `x ← (1−γ)·x − γ·ρ·U·Vᵀ` for `d = U·S·Vᵀ`."""
    alpha, gamma, rho = 0.1, 0.05, 4.0
    (param,) = parameters((12, 4, 3, 3), dtype=dtype)
    ball = wf.SpectralBall(radius=rho, min_size=0)
    optimizer = wf.SFW([param], gamma, 1 - alpha, rescale=None, constraint=ball, backend=backend)
    start = x = param.detach().flatten(1).double().clone()
    d = torch.zeros_like(x)
    for step in range(10):
        param.grad = noise(param.shape, step, dtype)
        optimizer.step()
        d = (1 - alpha) * d + alpha * param.grad.flatten(1)
        u, _, vt = torch.linalg.svd(d, full_matrices=False)
        x = (1 - gamma) * x - gamma * rho * u @ vt
    assert error(param.detach().flatten(1) - start, x - start) < tolerance
