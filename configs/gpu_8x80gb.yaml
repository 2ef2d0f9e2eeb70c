# Eight 80 GB cards: all weights of Qwen3.5-9B under FSDP2, on grade-school maths.
# It needs the `hybrid` and `data` extras.
#   lit-rl fit -c configs/gpu_8x80gb.yaml
# Memory on a card, an estimate from `lit-rl doctor` and never measured: 16 GB for weights and optimizer, and peaks of
# 68 GB in sampling and 57 GB in an update, since the cache and the micro-batches grow to fill the card.
seed_everything: 0
model:
  class_path: lit_rl.GRPO
  init_args:
    policy: Qwen/Qwen3.5-9B
    rewards:
      correct: lit_rl.rewards.last_number
    group_size: 8
    sampling:
      max_new_tokens: 2048
    lr: 1e-6
    kl_coef: 0.01
data:
  train: openai/gsm8k:main
  val_split: 128
  prompt_template: "{question}\nReason step by step, and end with the answer."
  as_chat: true
  chat_template_kwargs:
    enable_thinking: false
  max_prompt_tokens: 1024
  batch_size: 64
trainer:
  precision: bf16-mixed
  strategy:
    class_path: lightning.pytorch.strategies.ModelParallelStrategy
  devices: 8
  max_steps: 300
  val_check_interval: 25
  default_root_dir: runs/gpu_8x80gb
