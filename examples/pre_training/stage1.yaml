seq_len: 64
rows: packed
seed: 3
global_batch_size: 12
max_passes: 1
sources:
  web: {path: data/web, where: [[score, ">=", 0.5]], mute: [7056]}
  code: {path: data/code}
  math: {path: data/math}
phases:
  - {tokens: 150K, weights: {web: 7, code: 2, math: 1}}
  - {tokens: 50K, weights: {web: 1, code: 1, math: 2}}  # The cool-down.
