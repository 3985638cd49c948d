input: {preset: nvfp4, amax: running}
weight: {format: {exponent_bits: 3, mantissa_bits: 0, bias: 3, specials: none}, block: [16, 16]}
grad_output: float
output: {codec: mx4, group_size: 16, scale_rounding: even}
compute_dtype: bfloat16
