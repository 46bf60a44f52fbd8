# python examples/prune_finetune.py configs/fashion_mnist.yaml --data DIR
# An epoch is 235 steps, so about half of the training is fine-tuning at the final sparsity.
version: 2
model:
  - {type: Linear, in_features: 784, out_features: 300}
  - {type: ReLU}
  - {type: Linear, in_features: 300, out_features: 100}
  - {type: ReLU}
  - {type: Linear, in_features: 100, out_features: 10}
prune:
  - sparsity: 0.9
    distribution: global
    schedule: {type: cubic, start: 400, end: 2400, every: 50}
train: {data: fashion-mnist, epochs: 20, batch_size: 256, lr: 2e-3}
