"""Choose and repair a pruned model's weights from data, one linear map after another.

sample          keeps a bounded, random part of the data
tape            records the model's run on it, for replays that can pause
products        sees a matrix product or a convolution as rows of inputs and results
maps            finds the weights that can be fitted, and their uses
sensitivity     tells how much each row and output matters
walking         replays the dense and the pruned model up to each map
least_squares   states one map's problem
admm            solves it
split           divides the level among the maps
channels        chooses channels
fitting         puts those together
"""

from wolfling.compress.reconstruction.fitting import Reconstruction
from wolfling.compress.reconstruction.sample import draw_sample

__all__ = ["Reconstruction", "draw_sample"]
