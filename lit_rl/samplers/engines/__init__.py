"""Sampling with vLLM, as a server or in the trainer's process."""
