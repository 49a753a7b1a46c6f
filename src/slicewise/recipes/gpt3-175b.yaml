# GPT-3 175B with the hyperparameters of MLPerf Training, at a global batch of 2,048.
# For another batch b: warm up for ceil(265 x 1536 / b) steps, run ceil(108600 x 1536 / b),
# evaluate every ceil(24567 / b), and past b = 3,584 use a rate of 3e-5.
# MLPerf starts from a given checkpoint and trains on C4; this starts from scratch.
run:
  steps: 81450
model:
  preset: gpt3-175b
data:
  train: synthetic  # set your own, with its tokenizer
  seq_len: 2048
  batch_size: 2048
optim:
  lr: 2e-5
  warmup_steps: 199
  schedule: cosine
  final_lr_fraction: 0.1
  weight_decay: 0.1
  clip_norm: 1.0
compute:
  remat: full
eval:
  every: 12
  target_loss: 2.69
