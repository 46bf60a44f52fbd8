# For examples/prune_language_model.py: DistilGPT2's blocks at 50%, each then trained.
version: 2
prune:
  - targets: ["transformer.h.*"]
    sparsity: 0.5
    method: admm
    reconstruct: {epochs: 3}
train:
  window: 256
  calibration_windows: 32
  test_windows: 16
  batch_size: 1
