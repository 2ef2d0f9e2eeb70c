# One 80 GB card: gpt-oss-20b with LoRA, on grade-school maths. It needs the `lora` and `data` extras.
#   lit-rl fit -c configs/gpu_80gb.yaml
# Memory on a card, an estimate from `lit-rl doctor` and never measured: 44 GB for weights and optimizer, and peaks of
# 68 GB in sampling and 67 GB in an update, since the cache and the micro-batches grow to fill the card.
seed_everything: 0
model:
  class_path: lit_rl.GRPO
  init_args:
    policy: openai/gpt-oss-20b
    rewards:
      correct: lit_rl.rewards.last_number
    group_size: 8
    sampling:
      max_new_tokens: 1024
    lora:
      rank: 8  # each of 768 experts gets adapters
      alpha: 16
      base_dtype: bfloat16  # what its MXFP4 weights are unpacked to
    lr: 2e-5
data:
  train: openai/gsm8k:main
  val_split: 128
  prompt_template: "{question}\nReason step by step, and end with the answer."
  as_chat: true
  chat_template_kwargs:
    reasoning_effort: low
  max_prompt_tokens: 1024
  batch_size: 16
trainer:
  precision: bf16-mixed
  max_steps: 300
  val_check_interval: 25
  default_root_dir: runs/gpu_80gb
