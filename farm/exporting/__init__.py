"""Writes a float model as a quantised ONNX file, in the form that another runtime takes.

A *target* is such a runtime. A *group* is a product, or a node that joins tensors, with the nodes
that only process its result. Each group gets one width. Data goes one way:

1. `preparing` gives every layer the same shape: a Conv or Gemm with weights and a bias of its own.
2. `groups` divides the network, and finds each tensor's range on the samples.
3. `balancing` moves the channels' scales into the neighbouring weights.
4. `grids` gives each tensor one scale and zero point for each width.
5. `writing` writes the nodes for a choice of widths.

`exporter` runs these steps, and chooses the widths with the harms of `farm.precision`.
"""
