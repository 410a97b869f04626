"""Lowers a float model's precision, layer by layer, within a tolerance for quantisation error.

A layer's *form* is how it computes, such as int8, and its *harm* is the squared error that it alone
causes in that form. A *mix* has a form for each layer. Data goes one way:

1. `folders` reads the samples.
2. `study` calibrates on them, and measures harms and errors.
3. `survey` gives each layer's time in each form.
4. `choice` picks the fastest forms within the tolerance, which make a `recipe`.
5. `rewrite` turns the model and the recipe into standard quantised ONNX.

`mixing` runs these steps, unless `reuse` finds that a stored mix will do.
"""
