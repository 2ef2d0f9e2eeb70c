# MaxRL: advantages are divided by the group's mean reward instead of its std, so hard prompts weigh more. No KL term.
# "Maximum Likelihood Reinforcement Learning", arXiv 2602.02710
#   lit-rl fit -c configs/grpo.yaml -c configs/maxrl.yaml
#
# The paper's rewards are 0 or 1. Any that are never negative will do here, and with a penalty, set the advantage's
# `lowest`. A larger group_size comes closer to maximum likelihood.
model:
  init_args:
    advantage: lit_rl.advantages.MaxRL
    aggregation: lit_rl.aggregations.TokenMean
    kl_coef: 0.0
    epochs: 1
    minibatches: 1
