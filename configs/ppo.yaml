# PPO teaches distilgpt2 to continue film reviews positively, as judged by a sentiment classifier.
#   lit-rl fit -c configs/ppo.yaml -c callbacks/adaptive_kl.yaml
seed_everything: 0
model:
  class_path: lit_rl.PPO
  init_args:
    policy: distilbert/distilgpt2
    rewards:
      positive:
        class_path: lit_rl.rewards.Classifier
        init_args:
          model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
          label: POSITIVE
    sampling:
      max_new_tokens: 16
    val_sampling: ${model.init_args.sampling}  # validate on sampled text, not greedy
    minibatches: 2
    lr: 4e-5
    lr_schedule: linear  # a critic can only catch up with a policy that slows down
    kl_coef: 0.05
data:
  train: review_openings  # a built-in task, whose validation openings never occur in training
  val: review_openings
  batch_size: 64
trainer:
  max_steps: 36
  val_check_interval: 18
  default_root_dir: runs/ppo
