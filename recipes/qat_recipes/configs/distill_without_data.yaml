# What changes in distill.yaml with no --train, when the model writes its own text.
gptq_tokens: 16384
learning_rate: 1.0e-4
hidden_log1p: true
