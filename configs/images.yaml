# SmolVLM-256M-Instruct learns to count the circles of one colour in a picture. It needs the `images` extra.
#   python examples/draw_shapes.py
#   lit-rl fit -c configs/images.yaml
seed_everything: 0
model:
  class_path: lit_rl.GRPO
  init_args:
    policy: HuggingFaceTB/SmolVLM-256M-Instruct
    # Each picture is one tile of 256 pixels, which takes 16 tokens. The model's own settings make it 17 tiles of 512.
    processor_kwargs:
      do_image_splitting: false
      size: {longest_edge: 256}
      max_image_size: {longest_edge: 256}
      image_seq_len: 16
    rewards:
      correct: lit_rl.rewards.last_number
    advantage: lit_rl.advantages.MaxRL  # Pictures that are seldom counted rightly weigh more.
    group_size: 16
    sampling:
      max_new_tokens: 4  # The number comes first, so the rest of the sentence is not waited for.
    lr: 1e-5
    lr_schedule: linear
data:
  train: runs/shapes/train.jsonl
  val: runs/shapes/val.jsonl
  batch_size: 8
trainer:
  max_steps: 128
  val_check_interval: 32
  default_root_dir: runs/images
