"""An environment that asks for its own process, in a module that is quick to import there."""

import os


class Apart:
    own_process = True

    def __init__(self, size: int = 1):
        self.size = size

    def reset(self, row, seed):
        return str(os.getpid())

    def step(self, text: str):
        """Do nothing."""
