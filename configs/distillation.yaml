# On-policy distillation: SmolLM2-135M-Instruct answers, and SmolLM2-360M-Instruct scores each of its tokens.
#   lit-rl fit -c configs/distillation.yaml
seed_everything: 0
model:
  class_path: lit_rl.GRPO
  init_args:
    policy: HuggingFaceTB/SmolLM2-135M-Instruct
    losses:
      - class_path: lit_rl.losses.Distillation
        init_args:
          teacher: HuggingFaceTB/SmolLM2-360M-Instruct
    val_metrics:  # only logged. As `rewards`, with a group_size above 1, it would train too
      correct: lit_rl.rewards.last_number
    group_size: 1  # nothing compares a prompt's episodes
    sampling:
      max_new_tokens: 20
    lr: 5e-5
    lr_schedule: linear
data:
  train: arithmetic
  val: arithmetic
  batch_size: 32
trainer:
  max_steps: 60
  val_check_interval: 20
  default_root_dir: runs/distillation
  callbacks:
    - class_path: lit_rl.callbacks.Checkpoints
      init_args:
        monitor: val/metrics/correct  # there is no val/reward
