# Train low-rank adapters on Q(W + BA), so that the merged model is the one that was trained.
learning_rate: 1.0e-3
lora_rank: 16
trainer:
  gradient_clip_val: 1.0
