"""The Triton kernels. This file imports nothing, so that Triton loads only for a GPU."""
