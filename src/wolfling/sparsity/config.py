"""`Sparsity`, as the user gives it."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from wolfling.model import selection
from wolfling.model.channels import Channels
from wolfling.ranges import BELOW_ONE, check_choice
from wolfling.rules.options import integer

COUNT = integer(0, 2**53)


@dataclass(frozen=True)
class Sparsity:
    """Train a model so that an exact share of its weights is zero, with nothing to do afterwards.

    Give it to any optimizer as `sparsity=`. The optimizer keeps `z`, the dense weights that its
    moves would have reached, and the model holds only the entries of `z` that score highest. So a
    weight that was pruned too early can come back. For a move `Δ` at step `t`, after any
    decoupled weight decay of `z`:

        z ← z + Δ·density^−¼ where the weight is kept, and z + Δ elsewhere
        a = |z|·(1 − ρ + ρ·(√v/mean(√v) + 0.1))
        s = a / ‖the entries of a that this tensor keeps‖
        τ = the quantile of s at 1 − (1 − level)^min(1, 2t/total_steps)
        x = z·(ρ + (1 − ρ)·(1 − (τ/s)³)^⅓) where s > τ, and 0 elsewhere

    Here `v` is the rule's second moment; without one, `a = |z|`. A tensor's rigidity
    `ρ = 1/(1 + (Σ lr/rms(z))²)` stays near 1 in fine-tuning and soon falls to 0 from scratch. At 0,
    the score is LAMP (Lee et al. 2021) and the threshold is Feather's (Glentis Georgoulakis et al.
    2023). While a tenth of a tensor has never had a gradient, as in an embedding, `a = |z|` and its
    scores are multiplied by `1 + 2ρ`.

    Groups with equal `Sparsity` share one budget, and `"sparsity": None` leaves one dense.

    Args:
        level: The share of the covered weights that ends at zero. Covered are the trainable weight
            matrices, kernels and tables with over `min_size` entries, unless under `weight_norm`.
            Each keeps at least one entry. Gains and biases are not covered, whatever their shape.
        total_steps: The optimizer steps in the whole run. The level is exact from the middle on.
            At 0 it holds from the first step, to go on training a model that is already sparse.
        by: What is kept or removed as one, and so what `level` is a share of.

            - `"weight"`: single weights.
            - `"block"`: four neighbouring inputs of one output; in a convolution, four input
              channels at one tap. Each weight takes its block's norm of `s` as its score.
              Embedding tables are not covered.
            - The result of [`channels`][wolfling.channels]: that share of each group's channels,
              which [`shrink`][wolfling.shrink] removes after training. They go for good, along a
              cubic, in order of `Σ v·w²` over the weights that read them; under a rule without
              `v`, in order of those weights' norm times their makers'.
        uniform: Hold each tensor at the level. Otherwise they share one threshold, which leaves
            small layers denser and keeps more accuracy.
        min_size: Tensors with no more entries than this stay dense.
        exclude: Parameters, layers, layer classes, names or glob patterns that stay dense too.

    Examples:
        >>> model = nn.Linear(100, 100)
        >>> optimizer = wf.AdamW(model, sparsity=wf.Sparsity(0.9, total_steps=10))
        >>> for _ in range(10):
        ...     optimizer.zero_grad()
        ...     model(torch.randn(8, 100)).square().mean().backward()
        ...     optimizer.step()
        >>> int(model.weight.count_nonzero())
        1000
    """

    level: float
    total_steps: int
    _: KW_ONLY
    by: Literal["weight", "block"] | Channels = "weight"
    uniform: bool = False
    min_size: int = selection.MIN_SIZE
    exclude: selection.Excluded = field(default=(), compare=False)

    def __post_init__(self) -> None:
        BELOW_ONE.check_field(self, "level")
        if not isinstance(self.by, Channels) and self.by not in ("weight", "block"):
            raise ValueError(
                "Sparsity's by must be 'weight', 'block' or wf.channels(model, example), "
                f"not {self.by!r}"
            )
        checked = {
            "total_steps": COUNT.check("Sparsity's total_steps", self.total_steps),
            "min_size": COUNT.check("Sparsity's min_size", self.min_size),
            "uniform": check_choice("Sparsity's uniform", self.uniform, (False, True)),
            "exclude": selection.as_parts(self.exclude),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
