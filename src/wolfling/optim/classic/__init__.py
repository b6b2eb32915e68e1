"""Drop-in replacements for `torch.optim`'s optimizers.

They have the same arguments, defaults, state names and results, and load its checkpoints.
`foreach` and `fused` change nothing. `capturable=True` and `differentiable=True` are refused.
"""

from wolfling.optim.classic.adagrad import Adadelta, Adagrad, RMSprop
from wolfling.optim.classic.adam import Adam, AdamW, NAdam
from wolfling.optim.classic.sgd import SGD

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "NAdam", "RMSprop"]
