# python examples/embedding_bmm.py
# Each of an input's 4 fields looks up one row of a shared table and has its own sparse matrix.
version: 2
model:
  - {type: SparseEmbedding, num_embeddings: 400, embedding_dim: 64, sparsity: 0.75, sparse_grad: true}
  - {type: SparseBmm, batch: 4, rows: 32, cols: 64, sparsity: 0.8}
  - {type: ReLU}
  - {type: Flatten}
  - {type: SparseLinear, in_features: 128, out_features: 4, sparsity: 0.5}
train: {steps: 300, batch_size: 256, lr: 1e-2}
