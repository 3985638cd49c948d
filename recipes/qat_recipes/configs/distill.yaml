# Train a quantized causal language model to match a float teacher.
learning_rate: 1.0e-4
trainer:
  gradient_clip_val: 1.0
