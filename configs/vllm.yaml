# A vLLM engine in each of the trainer's processes. It needs the vllm extra.
#   lit-rl fit -c configs/grpo.yaml -c configs/vllm.yaml
model:
  init_args:
    sampler:
      class_path: lit_rl.samplers.VLLM
