"""From a batch of prompts to a rollout: the episode loop and rewards."""
