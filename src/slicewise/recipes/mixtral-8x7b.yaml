# Mixtral 8x7B, at 1M tokens a step. It is planned for one v5p-128.
run:
  tokens: 1e12
model:
  preset: mixtral-8x7b
data:
  train: synthetic  # set your own, with its tokenizer
  seq_len: 4096
  batch_size: 256
optim:
  lr: 3e-4
mesh:
  ici: {expert: 4}
compute:
  remat: attention
