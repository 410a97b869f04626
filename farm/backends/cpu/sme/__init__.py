"""Products on the matrix unit of Arm's SME2."""
