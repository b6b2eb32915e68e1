"""Fine-tune MiniLM densely and in `sparse_groups`, at one ordinary rate, and prune the latter.

It needs `transformers` and the `lab` extra. DIR holds Penn Treebank:

    python examples/prune_minilm.py DIR --seed 0
"""

from pathlib import Path

import typer

import wolfling as wf
from wolfling import lab


def main(data: Path, sparsity: float = 0.5, lr: float = 5e-5, seed: int = 0) -> None:
    """Print the validation and test accuracy of the pruned model and of the dense one."""
    task = lab.load_task("minilm-embeddings", data)
    shaped = lab.train(
        task, lambda model: wf.Adam(wf.sparse_groups(model, sparsity), lr), seed=seed
    )
    dense = lab.train(task, lambda model: wf.Adam(model.parameters(), lr), seed=seed)
    for name, model in (("pruned", wf.prune(shaped.model, sparsity)), ("dense", dense.model)):
        validation, test = (
            lab.evaluate(model, task, part) for part in (task.validation, task.test)
        )
        print(f"{name}: validation {validation['accuracy']:.1f}, test {test['accuracy']:.1f}")


if __name__ == "__main__":
    typer.run(main)
