# For examples/prune_language_model.py: the 24 linear layers of DistilGPT2's blocks, in one shot.
version: 2
prune:
  - targets: ["transformer.h.*"]
    sparsity: 0.5
    method: wanda
train:
  window: 256
  calibration_windows: 32
  test_windows: 16
  batch_size: 2
