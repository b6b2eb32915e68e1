"""Find the channels that must be removed together, and remove them.

`labels` gives every index of every weight a label, and `rules` says how each operation carries
labels along and which ones it joins. `grouping` reads the groups off the result. `narrowing`
cuts channels out of layers, and `checking` compares the narrow model with the wide one.
"""

from wolfling.compress.structured.shrinking import channels, shrink

__all__ = ["channels", "shrink"]
