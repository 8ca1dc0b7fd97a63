"""A ViT, a module or a file becomes one ONNX graph. The rest are general rewrites of such a graph."""
