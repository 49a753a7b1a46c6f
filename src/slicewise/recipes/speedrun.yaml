# The least time to a loss, [sized by `model.layers`](speedrun.md).
run:
  tokens: 819200
model:
  layers: 2
  width: 128
  heads: 2
  qk_norm: head
  scale_embeddings: true
  smear: true
  bigram_rows: 2048
data:
  seq_len: 64
  batch_size: 16
optim:
  name: muon
  polar_steps: 3
  lr: 0.02
  embedding_lr_factor: 0.3
  schedule: linear
  final_lr_fraction: 0
  momentum: 0.9
  beta2: 0.99
  weight_decay: 0.03
derive:
  model.width: {model.layers: 1}
  model.heads: {model.width: 1}
  model.bigram_rows: {model.width: 2}
  data.seq_len: {model.layers: 1.4}
  data.batch_size: {model.layers: 1.2}
  optim.lr: {model.width: -0.5}
  run.tokens: {model.layers: 2, model.width: 2}
