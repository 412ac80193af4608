"""Attention layers: deferring their norms until RoPE, so that one pass does both."""
