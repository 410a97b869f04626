"""A model's answers on a folder of samples, against their labels and against float32's."""
