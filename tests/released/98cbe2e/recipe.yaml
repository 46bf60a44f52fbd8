version: 1
prune:
  - {sparsity: 75%, schedule: {start: 2, end: 14, every: 3}}
  - {targets: "*.word_embeddings", types: Embedding, sparsity: 0.9, schedule: {end: 12, every: 4}}
  - {targets: "*.query", sparsity: 0.5, method: movement, schedule: {start: 3, end: 13, every: 5}}
  - {targets: "*.value", sparsity: 0.5, method: wanda, schedule: {end: 12, every: 6}}
train: {lr: 1e-2}
