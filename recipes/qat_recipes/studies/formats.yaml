name: Element format by scale rule, cast directly
run: {model: HuggingFaceTB/SmolLM2-135M, eval_batches: 8}
spec: mxfp4
grid:
  format: [e2m1, e2m3, e4m3fn, int4]
  scale_rounding: [floor, ceil, even, rceil, mse]
