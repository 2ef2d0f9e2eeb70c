"""A run's folder: its layout, its versions, its lock, its metrics file and its journals. Nothing here needs torch."""
