# Smooth a causal language model, and choose its codes by GPTQ. Nothing is trained.
smoothing: 0.4
calibration_batches: 32
