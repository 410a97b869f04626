"""What `farm check` measures of a model and of its baseline."""
