# python examples/prune_finetune.py
# Trains dense for 2 epochs, prunes to 95% over the next 8 and fine-tunes for 10, at 12 steps each.
version: 2
model:
  - {type: Linear, in_features: 64, out_features: 1024}
  - {type: ReLU}
  - {type: Linear, in_features: 1024, out_features: 1024}
  - {type: ReLU}
  - {type: Linear, in_features: 1024, out_features: 10}
prune:
  - sparsity: 0.95
    distribution: erk
    schedule: {type: cubic, start: 24, end: 120, every: 8}
train: {data: digits, epochs: 20, batch_size: 128, lr: 2e-3}
