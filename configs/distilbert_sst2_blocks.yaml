# For `sparselayers finetune --quantize`: DistilBERT's encoder at 80%, in blocks that suit int8.
# docs/quantization.md has the command.
version: 2
prune:
  - targets: ["distilbert.transformer.*"]
    sparsity: 0.8
    structure: 1x4
    method: sparsegpt
    schedule: {type: cubic, initial: 0.55, start: 0, end: 300, every: 100}
train:
  steps: 2400
  batch_tokens: 384
  calibration_batches: 20
  lr: 6e-4
  warmup: 30
  # The dense embeddings would cost the optimizer more than all the sparse layers do.
  freeze: distilbert.embeddings
  distill:
    temperature: 2
    block_weight: 40
    dtype: bfloat16  # write float32 for a processor without AVX-512 BF16 or AMX
  trainer: {adam_beta2: 0.98}
