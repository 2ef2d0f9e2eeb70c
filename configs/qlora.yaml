# QLoRA: adapters on a base that is packed into 4 bits as it loads. It needs the `qlora` extra.
#   lit-rl fit -c configs/grpo.yaml -c configs/qlora.yaml
model:
  init_args:
    lora:
      base_dtype: nf4
    lr: 2e-4  # adapters need about ten times the rate of whole weights
trainer:
  default_root_dir: runs/qlora
