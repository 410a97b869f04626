"""From a model and the stored results to what is compiled for a device class."""
