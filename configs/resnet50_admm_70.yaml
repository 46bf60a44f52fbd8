# For examples/prune_image_model.py: ResNet-50 at 70%, layer by layer. `all` spares the stem.
version: 1
prune:
  - types: all
    sparsity: 0.7
    method: admm
train:
  calibration_images: 128
  batch_size: 4
  test_every: 2
