"""The networks of the built-in tasks and of both papers."""

from wolfling.lab.models.densenet import densenet121
from wolfling.lab.models.lstm import LanguageModel
from wolfling.lab.models.resnet import resnet34
from wolfling.lab.models.small import lenet5, mlp, small_cnn

__all__ = ["LanguageModel", "densenet121", "lenet5", "mlp", "resnet34", "small_cnn"]
