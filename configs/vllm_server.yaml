# A vLLM server on other GPUs, which samples the next rollout while this one trains.
#   CUDA_VISIBLE_DEVICES=1 lit-rl serve -c configs/grpo.yaml -c configs/vllm_server.yaml
#   CUDA_VISIBLE_DEVICES=0 lit-rl fit -c configs/grpo.yaml -c configs/vllm_server.yaml
model:
  init_args:
    sampler:
      class_path: lit_rl.samplers.VLLMServer
      init_args:
        url: http://127.0.0.1:8000
    max_staleness: 1
