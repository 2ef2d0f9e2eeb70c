"""Where users' code runs: the event loop, threads and processes, and how a signal breaks it off."""
