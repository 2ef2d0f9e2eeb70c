# Draws prompts by how likely their groups are to have unequal rewards, and so to teach.
#   lit-rl fit -c configs/grpo.yaml -c callbacks/curriculum.yaml
trainer:
  callbacks+:
    - class_path: lit_rl.callbacks.Curriculum
      init_args:
        by: null  # a column, such as a level or a topic, whose rows share evidence
        start: null  # a file from `lit-rl validate --output` on the training prompts
