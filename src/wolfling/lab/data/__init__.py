"""Readers of the public data sets, from a folder, an archive or a download."""

from wolfling.lab.data.cifar import read_cifar10
from wolfling.lab.data.files import Location
from wolfling.lab.data.mnist import FASHION_MNIST, MNIST, read_mnist
from wolfling.lab.data.ptb import read_ptb, read_ptb_characters, read_ptb_sentences

__all__ = [
    "FASHION_MNIST",
    "MNIST",
    "Location",
    "read_cifar10",
    "read_mnist",
    "read_ptb",
    "read_ptb_characters",
    "read_ptb_sentences",
]
