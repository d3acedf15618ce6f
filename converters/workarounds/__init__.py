"""Workarounds for TensorRT's builder, one module for each fault.

Each module says in which version the fault was seen. A workaround of a line or two stays in the lowering or
rule that it belongs to. docs/workarounds.md lists all of them, each with the test that shows if it is needed.
"""
