"""Reading what a model's function does, without letting it touch anything real.

The function runs on proxies. What it does to the heads goes into a `Graph`, for `norms` or `rope`
to recognise. All else that it reads, decides and computes goes into a `Script`, which becomes the
program that runs in its place: guards first, and then its weights or tables.
"""
