"""How a rule's move is applied to the weights, and the phases of a step that join the two."""
