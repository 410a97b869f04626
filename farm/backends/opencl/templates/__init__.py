"""The templates for a GPU."""
