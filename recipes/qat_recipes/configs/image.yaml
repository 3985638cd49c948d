# Classify images. For a timm model with weights, give its name and tag, and its image_size.
model: cnn
train: fashion-mnist
eval: fashion-mnist
image_size: 28
batch_size: 64
pretrain_steps: 1000
steps: 300
learning_rate: 1.0e-3
