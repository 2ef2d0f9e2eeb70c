"""From a batch of prompts to rewarded episodes. Start reading at `scheduler.py`."""
