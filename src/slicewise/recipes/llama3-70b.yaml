# Llama 3 70B, with the peak rate of its report (arXiv 2407.21783) and 4M tokens a step.
# It is planned for one v5p-512.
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
  remat: qkv
