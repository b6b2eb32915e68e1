"""How a rule's move is applied to the weights, and the stages of a step that join the two."""
