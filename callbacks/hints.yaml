# Starts the turn of a prompt that always fails with the first part of its solution.
#   lit-rl fit -c configs/gsm8k.yaml -c callbacks/hints.yaml --trainer.callbacks.column answer
trainer:
  callbacks+:
    - class_path: lit_rl.callbacks.Hints
      init_args:
        column: solution  # each row's solution, as the policy should write it
