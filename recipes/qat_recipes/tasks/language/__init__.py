"""Recipes for Hugging Face causal language models."""
