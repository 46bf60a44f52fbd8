# For examples/prune_image_model.py: ResNet-50 at 80%, shared out by sensitivity and trained.
version: 2
prune:
  - spare_head: false  # the figures in docs/calibration.md include the classifier
    sparsity: 0.8
    method: admm
    distribution: sensitivity
    reconstruct: {epochs: 1, rate: 0.02}
train:
  calibration_images: 512
  batch_size: 4
  test_every: 2
