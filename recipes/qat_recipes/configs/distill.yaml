# Train a quantized causal language model to match a float teacher.
learning_rate: 2.0e-4
smoothing: 0.4
hidden_weight: 2.0
trainer:
  gradient_clip_val: 1.0
