# For examples/lora.py. Each step trains on one window.
version: 2
prune:
  - targets: "model.layers.*"
    sparsity: 50%
    method: wanda

train:
  window: 256
  calibration_windows: 8
  steps: 24
  rank: 8
  learning_rate: 0.001
  test_windows: 8
