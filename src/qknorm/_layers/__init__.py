"""What the PyTorch and Flax layers share, and model configs."""
