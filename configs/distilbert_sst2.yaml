# For `sparselayers finetune`: each of the 36 linear layers in DistilBERT's encoder ends at 90%.
# docs/finetuning.md has the command.
version: 2
prune:
  - targets: ["distilbert.transformer.*"]
    sparsity: 0.9
    method: sparsegpt
    schedule: {type: cubic, initial: 0.7, start: 0, end: 450, every: 150}
train:
  steps: 3200
  batch_tokens: 384
  calibration_batches: 20
  lr: 8e-4
  warmup: 30
  # The dense embeddings would cost the optimizer five times what all the sparse layers do.
  freeze: distilbert.embeddings
  distill:
    temperature: 2
    block_weight: 40
    dtype: bfloat16  # write float32 for a processor without AVX-512 BF16 or AMX
  trainer: {adam_beta2: 0.98}
