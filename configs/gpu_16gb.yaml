# One 16 GB card: Qwen3.5-4B with QLoRA, on grade-school maths. It needs the `qlora`, `hybrid` and `data` extras.
#   lit-rl fit -c configs/gpu_16gb.yaml
# Memory on a card, an estimate from `lit-rl doctor` and never measured: 5 GB for weights and optimizer, and peaks of
# 13 GB in sampling and 13 GB in an update, since the cache and the micro-batches grow to fill the card.
seed_everything: 0
model:
  class_path: lit_rl.GRPO
  init_args:
    policy: Qwen/Qwen3.5-4B
    rewards:
      correct: lit_rl.rewards.last_number
    group_size: 8
    sampling:
      max_new_tokens: 512
    lora:
      base_dtype: nf4
    lr: 2e-5
data:
  train: openai/gsm8k:main
  val_split: 128
  prompt_template: "{question}\nReason step by step, and end with the answer."
  as_chat: true
  chat_template_kwargs:
    enable_thinking: false
  max_prompt_tokens: 1024
  batch_size: 8
trainer:  # the precision follows the card: bf16-mixed, or 16-mixed on a T4
  max_steps: 300
  val_check_interval: 25
  default_root_dir: runs/gpu_16gb
