# One 24 GB card: Ministral 3 8B with QLoRA, on grade-school maths. It needs the `qlora` and `data` extras.
#   lit-rl fit -c configs/gpu_24gb.yaml
# Memory on a card, an estimate from `lit-rl doctor` and never measured: 8 GB for weights and optimizer, and peaks of
# 20 GB in sampling and 20 GB in an update, since the cache and the micro-batches grow to fill the card.
seed_everything: 0
model:
  class_path: lit_rl.GRPO
  init_args:
    policy: mistralai/Ministral-3-8B-Instruct-2512-BF16
    rewards:
      correct: lit_rl.rewards.last_number
    group_size: 8
    sampling:
      max_new_tokens: 1024
    lora:
      base_dtype: nf4
    lr: 2e-5
data:
  train: openai/gsm8k:main
  val_split: 128
  prompt_template: "{question}\nReason step by step, and end with the answer."
  as_chat: true
  max_prompt_tokens: 1024
  batch_size: 16
trainer:
  precision: bf16-mixed
  max_steps: 300
  val_check_interval: 25
  default_root_dir: runs/gpu_24gb
