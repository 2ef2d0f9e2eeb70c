# distilgpt2 learns to score the chosen side of each pair above the rejected one. examples/rlhf.py makes the pairs.
#   lit-rl fit -c configs/reward_model.yaml
#   lit-rl export runs/rlhf/reward runs/rlhf/reward-model --ckpt_path best
seed_everything: 0
model:
  class_path: lit_rl.RewardModel
  init_args:
    model: distilbert/distilgpt2
    lr: 1e-4  # for a small model and few pairs. A model of billions of parameters takes about 1e-5
    lr_schedule: linear
    centering: 0.01  # keeps rewards around 0, which the pairs alone leave open
data:
  train: runs/rlhf/pairs.jsonl  # rows of `prompt`, `chosen` and `rejected`
  val_split: 128
  batch_size: 16  # pairs a step
trainer:
  max_epochs: 2
  default_root_dir: runs/rlhf/reward
