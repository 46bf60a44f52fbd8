# python examples/prune_finetune.py configs/fashion_mnist_rigl.yaml --data DIR --seeds 0 1 2
# 95% sparse from the first step. The script also trains the same first pattern without regrowth.
# The settings were chosen with --holdout. Regrowth ends after three quarters of the 9,400 steps.
version: 2
model:
  - {type: Linear, in_features: 784, out_features: 300}
  - {type: ReLU}
  - {type: Linear, in_features: 300, out_features: 100}
  - {type: ReLU}
  - {type: Linear, in_features: 100, out_features: 10}
prune:
  - sparsity: 0.95
    method: random
    distribution: erk
    regrow: {method: rigl, fraction: 0.3, every: 100, end: 7000}
train: {data: fashion-mnist, epochs: 40, batch_size: 256, lr: 5e-3, weight_decay: 0.1}
