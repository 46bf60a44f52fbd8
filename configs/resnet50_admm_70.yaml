# For examples/prune_image_model.py: ResNet-50 at 70%, layer by layer. The stem is spared.
version: 2
prune:
  - spare_head: false  # the figures in docs/calibration.md include the classifier
    sparsity: 0.7
    method: admm
train:
  calibration_images: 128
  batch_size: 4
  test_every: 2
