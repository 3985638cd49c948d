# Fine-tune a causal language model on its next-token loss, with the casts on.
learning_rate: 2.0e-4
schedule: trapezoid
smoothing: 0.4
trainer:
  gradient_clip_val: 1.0
