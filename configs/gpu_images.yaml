# One 24 GB card: Qwen3-VL 4B with LoRA, on geometry problems with diagrams. It needs the `images`, `lora` and `data`
# extras, and torchvision for the model's processor.
#   lit-rl fit -c configs/gpu_images.yaml
# Memory on a card, an estimate from `lit-rl doctor` and never measured: 9 GB for weights and optimizer, and peaks of
# 20 GB in sampling and 20 GB in an update, since the cache and the micro-batches grow to fill the card.
seed_everything: 0
model:
  class_path: lit_rl.GRPO
  init_args:
    policy: Qwen/Qwen3-VL-4B-Instruct
    processor_kwargs:
      max_pixels: 802816  # A token covers 32 × 32 pixels, so a picture has at most 784.
    rewards:
      correct: lit_rl.rewards.last_number
    group_size: 8
    sampling:
      max_new_tokens: 2048
    lora:
      base_dtype: bfloat16
    lr: 2e-5
data:
  train: hiyouga/geometry3k
  val_split: 128
  prompt_template: "{problem}\nReason step by step, and end with the answer."
  max_prompt_tokens: 1280
  batch_size: 16
trainer:
  precision: bf16-mixed
  max_steps: 300
  val_check_interval: 25
  default_root_dir: runs/gpu_images
