# python examples/prune_finetune.py configs/fashion_mnist_cnn.yaml --data DIR
# An epoch is 469 steps, so a third of the training is at the final sparsity.
version: 2
model:
  - {type: Unflatten, dim: 1, unflattened_size: [1, 28, 28]}
  - {type: Conv2d, in_channels: 1, out_channels: 32, kernel_size: 5, stride: 2, padding: 2, bias: no}
  - {type: BatchNorm2d, num_features: 32}
  - ReLU
  - {type: Conv2d, in_channels: 32, out_channels: 64, kernel_size: 3, padding: 1, bias: no}
  - {type: BatchNorm2d, num_features: 64}
  - ReLU
  - {type: Conv2d, in_channels: 64, out_channels: 128, kernel_size: 3, stride: 2, padding: 1, bias: no}
  - {type: BatchNorm2d, num_features: 128}
  - ReLU
  - {type: Conv2d, in_channels: 128, out_channels: 128, kernel_size: 3, stride: 2, padding: 1, bias: no}
  - {type: BatchNorm2d, num_features: 128}
  - ReLU
  - Flatten
  - {type: Linear, in_features: 2048, out_features: 10}
prune:
  - sparsity: 90%  # the first convolution, with its one input channel, is spared
    distribution: global
    schedule: {type: cubic, start: 422, end: 1829, every: 50}
train: {data: fashion-mnist, epochs: 6, batch_size: 128, lr: 3e-3, weight_decay: 0.05}
