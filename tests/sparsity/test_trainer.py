"""Under Hugging Face's `Trainer`, an optimizer does what it does in a plain loop."""

import pytest
import torch
from accelerate.state import AcceleratorState
from support import noise
from torch import nn

import wolfling as wf

TOKENS = (5 * noise((8, 6), 0)).long().abs()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.norm = nn.Embedding(40, 40), nn.LayerNorm([6, 40])
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(40, 40))
        self.hidden, self.classifier = nn.Linear(40, 40), nn.Linear(40, 40)
        self.double()

    def forward(self, tokens):
        features = self.hidden(self.normed(self.norm(self.embedding(tokens))).tanh())
        logits = self.classifier(features.tanh())
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())}


def options(weight_decay):
    sparsity = wf.Sparsity(0.8, 4, min_size=100, exclude="classifier")
    return {"lr": 0.01, "weight_decay": weight_decay, "sparsity": sparsity}


def trained_by_trainer(folder, choose_optimizer):
    from transformers import Trainer, TrainingArguments

    model, dataset = Tagger(), [{"tokens": row} for row in TOKENS]
    constant = {"lr_scheduler_type": "constant", "max_grad_norm": 0, "save_strategy": "no"}
    arguments = TrainingArguments(folder, max_steps=3, use_cpu=True, report_to="none", **constant)
    try:
        Trainer(model, arguments, train_dataset=dataset, **choose_optimizer(model)).train()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    return model


@pytest.mark.parametrize(
    ("cls", "decay", "choose_optimizer"),
    [
        (wf.Muon, 0.3, lambda model: {"optimizers": (wf.Muon(model, **options(0.3)), None)}),
        (wf.AdamW, 0, lambda model: {"optimizer_cls_and_kwargs": (wf.AdamW, options(0))}),
    ],
    ids=["given the model", "given lists"],
)
def test_it_gives_the_plain_loops_weights(tmp_path, cls, decay, choose_optimizer):
    optimizer = cls(expected := Tagger(), **options(decay))
    for _ in range(3):
        optimizer.zero_grad()
        expected(TOKENS)["loss"].backward()
        optimizer.step()
    model = trained_by_trainer(tmp_path, choose_optimizer)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-5, atol=1e-6)
    sparse = [name for name, param in model.named_parameters() if not param.all()]
    assert sparse == ["embedding.weight", "hidden.weight"]
