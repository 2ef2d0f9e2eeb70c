# Says once what keeps a run from learning, and which setting to change. It is on by default: use this file to tune it.
trainer:
  callbacks+:
    - class_path: lit_rl.callbacks.Health
      init_args:
        ignore: []  # checks by name, such as truncated or equal_groups
        window: 10  # steps that a symptom is averaged over
