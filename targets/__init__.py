"""How ops run fast: each target's variants, kernels and tuning tables."""
