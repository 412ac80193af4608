"""The functions that `script.py` compiles, and their constants, live here.

`torch.compile` may start over, and ends only if it finds each under the same name again.
"""
