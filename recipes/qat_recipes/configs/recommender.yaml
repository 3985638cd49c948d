# Predict ratings or clicks. The pooled embeddings pass through the format in which FBGEMM sends
# them between devices, and the other layers take the spec.
model: dlrm
batch_size: 256
pretrain_steps: 500
steps: 200
learning_rate: 1.0e-3
rules:
  tables:
    weight: mxfp8
    output: {codec: padded_fp8_rowwise, row_dim: 32}
