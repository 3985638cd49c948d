"""Quantized forward passes for the layers of transformers and PEFT."""
