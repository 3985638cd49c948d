name: Element format by scale rule, cast directly
run: {model: HuggingFaceTB/SmolLM2-135M, eval_batches: 8}
spec: mxfp4
grid:
  format: [e2m1, e2m3, e4m3fn]
  scale_rounding: [floor, even, rceil, mse]
