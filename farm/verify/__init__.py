"""The samples, the reference and the rule for a right answer."""
