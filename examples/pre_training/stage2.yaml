after: stage1.yaml
seq_len: 256
rows: packed
global_batch_size: 6
max_passes: 1
sources:
  web: {path: data/web}
  code: {path: data/code}
  math: {path: data/math}
phases:
  - {tokens: 160K, weights: {web: 1, code: 1, math: 1}}
