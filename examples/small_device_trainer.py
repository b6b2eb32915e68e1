"""Train under Hugging Face's `Trainer` in as little memory as the library can."""

import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import wolfling as wf


def train(folder: str, resume_from: str | None = None) -> Trainer:
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 64}
    config = BertConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    model = BertForSequenceClassification(config)
    rows = [{"input_ids": torch.randint(16, (16,)) + 16 * y, "labels": y} for y in [0, 1] * 32]
    arguments = TrainingArguments(
        folder,
        max_steps=20,
        max_grad_norm=0,  # Clipping would need all the gradients at once.
        save_steps=10,
        logging_steps=5,
        dataloader_pin_memory=False,
        report_to="none",
    )
    optimizer = wf.AdamW(model, lr=5e-3, state_dtype=torch.int8)
    trainer = Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None))
    with wf.compress_activations(model, bits=4), wf.step_in_backward(optimizer):
        trainer.train(resume_from)
    return trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(folder)
        train(folder, resume_from=f"{folder}/checkpoint-10")
