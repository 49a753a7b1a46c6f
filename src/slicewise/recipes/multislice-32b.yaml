# The 32B model that Google trained on 199 slices of v5e-256 (50,944 chips) in 2023.
# The batch is 4 sequences a chip: 1,024 for each slice. The rate is MaxText's default.
run:
  steps: 1000
model:
  preset: multislice-32b
data:
  train: synthetic  # set your own, with its tokenizer
  seq_len: 2048
  batch_size: 203776
optim:
  lr: 3e-5
compute:
  remat: full
