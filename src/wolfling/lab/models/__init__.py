"""The networks of the built-in tasks and of both papers."""

from wolfling.lab.models.characters import CharacterLSTM, CharacterTransformer
from wolfling.lab.models.densenet import densenet121
from wolfling.lab.models.lstm import LanguageModel
from wolfling.lab.models.mobilenet import mobilenet
from wolfling.lab.models.resnet import resnet34
from wolfling.lab.models.small import lenet5, mlp, small_cnn

__all__ = [
    "CharacterLSTM",
    "CharacterTransformer",
    "LanguageModel",
    "densenet121",
    "lenet5",
    "mlp",
    "mobilenet",
    "resnet34",
    "small_cnn",
]
