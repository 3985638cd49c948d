# A delayed amax lags the data, so that values can overflow. With the current one they never do.
name: Rounding, saturation and fnuz in FP8 pretraining
run: {recipe: pretrain, steps: 120, eval_batches: 32}
train: true
seeds: [0, 1, 2]
baseline: {spec: default}
grid:
  spec:
    default:
      input: &forward {preset: fp8, amax: delayed}
      weight: *forward
      grad_output: &backward {preset: fp8, format: e5m2, amax: delayed}
    forward fnuz:
      {input: &fnuz {<<: *forward, format: e4m3fnuz}, weight: *fnuz, grad_output: *backward}
    forward toward_zero:
      {input: &zero {<<: *forward, rounding: toward_zero}, weight: *zero, grad_output: *backward}
    forward stochastic:
      {input: &random {<<: *forward, rounding: stochastic}, weight: *random, grad_output: *backward}
    forward nonfinite:
      {input: &strict {<<: *forward, overflow: nonfinite}, weight: *strict, grad_output: *backward}
    backward fnuz:
      {input: *forward, weight: *forward, grad_output: {<<: *backward, format: e5m2fnuz}}
    backward toward_zero:
      {input: *forward, weight: *forward, grad_output: {<<: *backward, rounding: toward_zero}}
    backward stochastic:
      {input: *forward, weight: *forward, grad_output: {<<: *backward, rounding: stochastic}}
    backward nonfinite:
      {input: *forward, weight: *forward, grad_output: {<<: *backward, overflow: nonfinite}}
