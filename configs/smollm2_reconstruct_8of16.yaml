# For examples/prune_language_model.py --model HuggingFaceTB/SmolLM2-135M:
# its blocks at 8:16, which suits int8, each then trained.
version: 2
prune:
  - targets: ["model.layers.*"]
    structure: "8:16"
    method: admm
    reconstruct: {epochs: 3}
train:
  window: 256
  calibration_windows: 32
  test_windows: 16
  batch_size: 1
