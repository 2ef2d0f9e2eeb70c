# RLOO: REINFORCE on whole episodes, each against the mean of the others in its group, with KL in the reward.
# "Back to Basics", arXiv 2402.14740
#   lit-rl fit -c configs/grpo.yaml -c configs/rloo.yaml
#
# Unlike the paper, the loss is divided by a fixed length, which only rescales it, and kl_coef is set for rewards of
# 0 or 1 instead of a reward model's.
model:
  init_args:
    advantage:
      class_path: lit_rl.advantages.RLOO
      init_args: {credit: episode}
    aggregation:
      class_path: lit_rl.aggregations.FixedLength
      init_args:
        length: ${oc.select:model.init_args.sampling.max_new_tokens,1024}
    kl_coef: 0.005
    kl_in: reward
    epochs: 1  # with one update a rollout the ratio is 1, and the clipped objective is plain REINFORCE
    minibatches: 1
