"""Triton kernels of the inference engine. None reads a value back, so all can be captured in a CUDA graph.

The KV cache and the recurrent states are passed as `address` tensors, which hold their `data_ptr()`. A captured graph
therefore stays valid when they are freed for training and allocated again elsewhere.
"""
