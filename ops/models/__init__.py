"""Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE, as one decoder that is built from the public ops."""
