# For examples/prune_language_model.py --model HuggingFaceTB/SmolLM2-135M:
# its blocks at 8:16, which suits int8.
version: 2
prune:
  - targets: ["model.layers.*"]
    structure: "8:16"
    method: sparsegpt
train:
  window: 256
  calibration_windows: 32
  test_windows: 16
  batch_size: 1
