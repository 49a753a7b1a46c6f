# Llama 3 70B at 4M tokens a step, with each layer's input on the host. It fits on one v6e-256.
run:
  tokens: 15e12
model:
  preset: llama3-70b
data:
  train: synthetic  # set your own, with its tokenizer
  seq_len: 8192
  batch_size: 512
optim:
  lr: 1.5e-4
  warmup_steps: 2000
compute:
  remat: full_offloaded
