"""Export a tree ensemble to ONNX, Treelite or PMML. docs/serving.md describes the inputs and outputs of each format.

`formats.export_model` is the entry point. Each format is a module with a function `write_model`. The formats share
`trees`, which converts trees to raw values, and `columns`, which describes the inputs.
"""
