"""Norm modules: what one computes, and running it on the kernel."""
