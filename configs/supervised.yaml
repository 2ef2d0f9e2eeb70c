# A warm start: SmolLM2-135M-Instruct imitates demonstrations. Here a row's is its prompt, answered by its reference.
#   lit-rl fit -c configs/supervised.yaml
#   lit-rl export runs/supervised/checkpoints/last.ckpt warm
#   lit-rl fit -c configs/grpo.yaml --model.policy warm
seed_everything: 0
model:
  class_path: lit_rl.GRPO
  init_args:
    policy: HuggingFaceTB/SmolLM2-135M-Instruct
    losses:
      - class_path: lit_rl.losses.Supervised
    rewards:  # for validation alone. Without any, validation gives the loss on held-out demonstrations
      correct: lit_rl.rewards.last_number
    sampling:
      max_new_tokens: 20
    lr: 5e-5
    lr_schedule: linear
data:
  train: arithmetic  # or a file of chats in `messages`, or of `prompt` and `completion`
  val: arithmetic
  batch_size: 32  # demonstrations a step
trainer:
  max_steps: 30
  val_check_interval: 10
  default_root_dir: runs/supervised
