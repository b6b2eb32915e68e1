"""Online convex optimization: play an optimizer against a stream of losses and measure regret."""

from wolfling.lab.online.conditional_gradient import OnlineConditionalGradient
from wolfling.lab.online.game import Game, Stream, fit_slope, play
from wolfling.lab.online.streams import (
    logistic_regression,
    matrix_completion,
    noisy_quadratics,
    reddi,
)

__all__ = [
    "Game",
    "OnlineConditionalGradient",
    "Stream",
    "fit_slope",
    "logistic_regression",
    "matrix_completion",
    "noisy_quadratics",
    "play",
    "reddi",
]
