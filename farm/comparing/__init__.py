"""The ways to run a model on a device class: building, timing and tuning them."""
