"""Private. The only package that imports Torch-TensorRT and TensorRT.

It holds the steps from export to a running plan, the uses of Torch-TensorRT's private names, and the checks
for which TensorRT is installed.

Other packages get the two libraries from ``torch_trt``. In particular, the converters call TensorRT's network
API directly, through the ``trt`` that they import from there.
"""
