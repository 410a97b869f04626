"""The tuning loop: search, finals, and the selection that a run leaves."""
