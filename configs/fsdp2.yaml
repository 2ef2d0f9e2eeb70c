# FSDP2: the policy, the critic, the reference and the optimizer's state are sharded over all devices.
#   lit-rl fit -c configs/grpo.yaml -c configs/fsdp2.yaml
# Without a vLLM server, sampling gathers the whole policy on each device. Lightning refuses 16-mixed precision here.
trainer:
  strategy:
    # Leave its data_parallel_size and tensor_parallel_size alone: lit_rl shards over every rank, whatever they say.
    class_path: lightning.pytorch.strategies.ModelParallelStrategy
  devices: auto  # a node: all its GPUs, or one process on a CPU
  num_nodes: 1
