# PPO against the reward model of configs/reward_model.yaml, which is also where its critic starts.
#   lit-rl fit -c configs/rlhf.yaml
seed_everything: 0
model:
  class_path: lit_rl.PPO
  init_args:
    policy: distilbert/distilgpt2
    critic: runs/rlhf/reward-model
    rewards:
      reward_model:
        class_path: lit_rl.rewards.Classifier
        init_args:
          model: runs/rlhf/reward-model
    val_metrics:  # logged, and never trained on. It shows whether the reward model's gain is real
      positive:
        class_path: lit_rl.rewards.Classifier
        init_args:
          model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
          label: POSITIVE
    sampling:
      max_new_tokens: 12
    val_sampling: ${model.init_args.sampling}  # validate on sampled text, not greedy
    minibatches: 2
    lr: 4e-5
    critic_lr: 1e-5
    lr_schedule: linear
    kl_coef: 0.1
data:
  train: review_openings
  val: review_openings  # openings that neither the pairs nor PPO's training have
  batch_size: 32
trainer:
  max_steps: 20
  val_check_interval: 20
  default_root_dir: runs/rlhf/ppo
