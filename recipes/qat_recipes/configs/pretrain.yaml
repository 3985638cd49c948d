# Train a causal language model from random weights, with quantized gradients.
# --model gives the architecture and the tokenizer; "tiny" is a byte-level model for a CPU.
model: tiny
spec: mxfp8_pretrain
steps: 500
batch_size: 16
seq_len: 64
learning_rate: 4.0e-3
weight_decay: 0.1
control: true
trainer:
  gradient_clip_val: 1.0
