"""The examples under real trainers, and torch's own tools around a step."""

import runpy
from contextlib import nullcontext
from pathlib import Path

import lightning
import pytest
import torch
from accelerate.state import AcceleratorState
from lightning.pytorch.core.optimizer import LightningOptimizer
from support import feed, identical, noise
from torch import nn

import wolfling as wf
from wolfling.model.selection import is_covered

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["train"]


def error_of(model, width):
    inputs = noise((100, width), 0)
    return nn.functional.mse_loss(model.cpu()(inputs), inputs[:, :1])


def test_hugging_faces_trainer_learns_and_resumes(tmp_path):
    train = example("hugging_face_trainer")
    full, resumed = train(tmp_path), train(tmp_path, f"{tmp_path}/checkpoint-10")
    identical(resumed.model.state_dict(), full.model.state_dict())
    first, *_, last = (entry["loss"] for entry in full.state.log_history if "loss" in entry)
    assert last < 0.6 * first
    assert [group["weight_decay"] for group in full.optimizer.param_groups] == [0.01, 0]
    assert all(state["exp_avg"].dtype == torch.int8 for state in resumed.optimizer.state.values())


def test_hugging_faces_trainer_steps_in_backward_on_compressed_activations(tmp_path, monkeypatch):
    def logged(trainer, key):
        return [entry[key] for entry in trainer.state.log_history if key in entry]

    train = example("small_device_trainer")
    small, resumed = train(tmp_path), train(tmp_path, f"{tmp_path}/checkpoint-10")
    assert logged(small, "loss")[-1] < 0.8 * logged(small, "loss")[0]
    assert logged(resumed, "loss") == pytest.approx(logged(small, "loss"), rel=0.01)

    monkeypatch.setattr(wf, "compress_activations", lambda model, bits: nullcontext())
    early = train(tmp_path)
    monkeypatch.setattr(wf, "step_in_backward", lambda optimizer: nullcontext())
    ordinary = train(tmp_path)
    identical(early.model.state_dict(), ordinary.model.state_dict())
    assert logged(early, "grad_norm") == pytest.approx(logged(ordinary, "grad_norm"))
    assert logged(small, "loss") != logged(early, "loss")


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_learns_on_compressed_activations(tmp_path, monkeypatch):
    def configure_optimizers(self):
        wf.compress_activations(self, bits=4)
        wf.step_in_backward(optimizer := wf.Adam(self, lr=5e-3))
        return optimizer

    cls = runpy.run_path(str(EXAMPLES / "lightning_module.py"))["Regression"]
    monkeypatch.setattr(cls, "configure_optimizers", configure_optimizers)
    options = {"devices": 1, "logger": False, "enable_checkpointing": False}
    lightning.Trainer(max_epochs=3, **options).fit(model := cls(), noise((20, 32, 32), 1))
    assert error_of(model.layers, 32) < 0.1


def test_accelerate_learns_and_resumes(tmp_path):
    train = example("accelerate_loop")
    full, resumed = train(tmp_path), train(tmp_path, resume=True)
    identical(resumed.state_dict(), full.state_dict())
    assert error_of(full, 8) < 0.3


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_learns_and_resumes(tmp_path):
    train = example("lightning_module")
    full, resumed = train(tmp_path), train(tmp_path, f"{tmp_path}/epoch=0.ckpt")
    identical(resumed.state_dict(), full.state_dict())
    assert error_of(wf.prune(full.layers, 0.9), 32) < 0.3


def test_lightnings_wrapper_reaches_the_optimizer_itself():
    model = nn.Linear(3, 1)
    optimizer = wf.Adam(model.parameters(), ema=0.9)
    feed(optimizer, 1)
    with LightningOptimizer(optimizer).averaged(model), pytest.raises(RuntimeError, match="leave"):
        optimizer.step()
    with wf.step_in_backward(LightningOptimizer(optimizer)):
        model(torch.ones(3)).backward()
        optimizer.step()
    assert optimizer.state[model.weight]["step"] == 2


def share_of_zeros(model):
    weights = torch.cat([p.flatten() for p in model.parameters() if is_covered(p)])
    return pytest.approx(1 - int(weights.count_nonzero()) / len(weights), abs=1 / len(weights))


def test_hugging_faces_trainer_ends_with_a_sparse_best_model(tmp_path):
    train = example("sparse_hugging_face_trainer")
    full, resumed = train(tmp_path), train(tmp_path, f"{tmp_path}/checkpoint-6")
    identical(resumed.model.state_dict(), full.model.state_dict())
    assert full.optimizer.defaults["sparsity"].total_steps == full.state.global_step
    assert min(entry["step"] for entry in full.state.log_history) == 12
    assert share_of_zeros(full.model) == 0.8
    assert full.state.best_metric < 2


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_ends_with_a_sparse_best_model(tmp_path):
    train = example("sparse_lightning_module")
    full, resumed = train(tmp_path), train(tmp_path, f"{tmp_path}/epoch=0.ckpt")
    identical(resumed.model.state_dict(), full.model.state_dict())
    for path, loss in full.checkpoint_callback.best_k_models.items():
        model = type(full.model).load_from_checkpoint(path, weights_only=True)
        assert (share_of_zeros(model) == 0.9) == bool(loss.isfinite())
    assert error_of(full.model.layers, 32) < 0.1


@pytest.mark.parametrize("compiled", ["nothing", "model", "step"])
def test_autocast_accumulation_clipping_and_compile_give_torchs_weights(compiled):
    def train(cls, compiled):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
        optimizer = cls(model.parameters(), lr=0.01)
        forward = torch.compile(model, backend="aot_eager") if compiled == "model" else model
        step = optimizer.step
        step = torch.compile(step, backend="aot_eager") if compiled == "step" else step
        for batches in noise((4, 2, 10, 8), 0):
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                for inputs in batches:
                    nn.functional.mse_loss(forward(inputs), inputs[:, :1]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            step()
        return model.state_dict()

    torch.testing.assert_close(train(wf.AdamW, compiled), train(torch.optim.AdamW, "nothing"))


def test_a_step_inside_autocast_keeps_full_precision(backend):
    def train(enabled):
        x = nn.Parameter(noise((40, 50), 0))
        optimizer = wf.SGD([x], lr=0.1, constraint=wf.NuclearBall(), backend=backend)
        x.grad = noise((40, 50), 1)
        with torch.autocast("cpu", enabled=enabled):
            optimizer.step()
        return x

    identical(train(True), train(False))
