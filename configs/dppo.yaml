# DPPO: a token is dropped once its probability has moved too far from the sampler's, in place of clipping its ratio.
# "Rethinking the Trust Region in LLM Reinforcement Learning", arXiv 2602.04879
#   lit-rl fit -c configs/grpo.yaml -c configs/dppo.yaml
#
# This is the paper's binary total variation. A rollout makes only 2 updates, the advantage and the aggregation stay the
# run's own, and the ratio is capped at 20, as in verl. For the paper's binary KL, set divergence: kl.
model:
  init_args:
    objective:
      class_path: lit_rl.objectives.DPPO
      init_args: {divergence: tv}
    kl_coef: 0.0
    minibatches: 2  # with one update, only a stale or rounded sampler moves a token's probability
