"""Loads and calls bundles. Nothing here imports JAX or IREE's compiler."""
