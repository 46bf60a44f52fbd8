model:
  - {type: Linear, in_features: 8, out_features: 12}
  - Tanh
  - {type: Linear, in_features: 12, out_features: 12}
  - Tanh
  - {type: Linear, in_features: 12, out_features: 8}
  - Tanh
  - {type: Linear, in_features: 8, out_features: 4}
prune:
  - {targets: ["0"], sparsity: 75%, schedule: {start: 2, end: 14, every: 3}}
  - {targets: ["2"], sparsity: 0.6, method: random, regrow: {method: set, every: 3, end: 15}}
  - {targets: ["4"], sparsity: 0.5, regrow: {method: rigl, every: 4, end: 16}}
  - {targets: ["6"], structure: "2:4", method: wanda, schedule: {type: linear, end: 12, every: 6}}
train: {lr: 1e-2, betas: [0.9, 0.99], note: {by: fixture}}
