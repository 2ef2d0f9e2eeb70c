# Dr. GRPO: GRPO without its two normalisations, by the group's std and by the episode's length, and with no KL term.
# "Understanding R1-Zero-Like Training: A Critical Perspective", arXiv 2503.20783
#   lit-rl fit -c configs/grpo.yaml -c configs/dr_grpo.yaml
#
# Unlike the paper, which has single turns only, each turn of a longer episode gets its own credit. The fixed length is
# still one turn's limit.
model:
  init_args:
    advantage:
      class_path: lit_rl.advantages.GroupNormalized
      init_args: {scale: none}
    aggregation:
      class_path: lit_rl.aggregations.FixedLength
      init_args:
        length: ${oc.select:model.init_args.sampling.max_new_tokens,1024}
    kl_coef: 0.0
