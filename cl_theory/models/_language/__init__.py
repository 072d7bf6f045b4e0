"""Causal language models: one transformer for GPT-2 and the Llama family, and its files."""
