"""Find the channels that must be removed together, and remove them.

`probes` turns the user's examples into the runs to watch. `labels` gives every index of every
weight a label, and `rules` says how each operation carries labels along and which ones it joins.
`grouping` reads the groups off the result, less those that `unseen` has doubts about. `dead` finds
the channels that can go, and `checking` cuts them out and compares the narrow model with the wide.
"""

from wolfling.compress.structured.shrinking import channels, shrink

__all__ = ["channels", "shrink"]
