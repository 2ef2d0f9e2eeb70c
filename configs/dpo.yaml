# DPO trains distilgpt2 on the pairs directly, with no reward model and no sampling. examples/rlhf.py makes the pairs.
#   lit-rl fit -c configs/dpo.yaml
seed_everything: 0
model:
  class_path: lit_rl.GRPO
  init_args:
    policy: distilbert/distilgpt2
    losses:
      - class_path: lit_rl.losses.DPO
        init_args:
          beta: 0.1
    lr: 5e-5  # for a small model and few pairs. A model of billions of parameters takes about 1e-6
    lr_schedule: linear
data:
  train: runs/rlhf/pairs.jsonl  # rows of `prompt`, `chosen` and `rejected`
  val_split: 128
  batch_size: 16  # pairs a step
trainer:
  max_epochs: 1
  default_root_dir: runs/rlhf/dpo
