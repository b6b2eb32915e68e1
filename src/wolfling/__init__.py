"""Fast, small, constrained PyTorch optimizers."""

from wolfling import migrations
from wolfling.activations import compress_activations
from wolfling.compress import (
    Summary,
    channels,
    distill,
    factorize,
    load_pruned,
    low_rank_groups,
    prune,
    save_pruned,
    shrink,
    sparse_groups,
    summary,
)
from wolfling.export import export
from wolfling.layers import to_dense, to_sparse
from wolfling.model.channels import Channels
from wolfling.optim.adaptive import AdaBound, AdaHMG, DiffGrad
from wolfling.optim.backward import step_in_backward
from wolfling.optim.base import Optimizer
from wolfling.optim.classic import SGD, Adadelta, Adagrad, Adam, AdamW, NAdam, RMSprop
from wolfling.optim.frank_wolfe import SFW, FWAdaBound, SpectralFWAdaBound
from wolfling.optim.muon import Muon
from wolfling.optim.muon_groups import muon_groups
from wolfling.optim.reports import Diagnosis, diagnose, state_bytes
from wolfling.optim.sensitive import GSAdam, GSRMSprop
from wolfling.rules.sensitivity import GradientSensitive
from wolfling.sets import (
    Ball,
    Box,
    GroupKSupport,
    KSparse,
    KSupport,
    L1Ball,
    L2Ball,
    LpBall,
    NuclearBall,
    Simplex,
    SpectralBall,
    SpectralKSupport,
    register_set,
)
from wolfling.sparsity import Sparsity

__all__ = [
    "SFW",
    "SGD",
    "AdaBound",
    "AdaHMG",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Ball",
    "Box",
    "Channels",
    "Diagnosis",
    "DiffGrad",
    "FWAdaBound",
    "GSAdam",
    "GSRMSprop",
    "GradientSensitive",
    "GroupKSupport",
    "KSparse",
    "KSupport",
    "L1Ball",
    "L2Ball",
    "LpBall",
    "Muon",
    "NAdam",
    "NuclearBall",
    "Optimizer",
    "RMSprop",
    "Simplex",
    "Sparsity",
    "SpectralBall",
    "SpectralFWAdaBound",
    "SpectralKSupport",
    "Summary",
    "channels",
    "compress_activations",
    "diagnose",
    "distill",
    "export",
    "factorize",
    "load_pruned",
    "low_rank_groups",
    "muon_groups",
    "prune",
    "register_set",
    "save_pruned",
    "shrink",
    "sparse_groups",
    "state_bytes",
    "step_in_backward",
    "summary",
    "to_dense",
    "to_sparse",
]

migrations.install()
