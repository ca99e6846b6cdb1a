"""Searches kernels' settings for the shapes of a source, on this machine or by way of a bundle."""
