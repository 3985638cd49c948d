"""Tensors in, tensors out: quantizers, products and their autograd rule."""
