"""Every patch and private name of Lightning, where it has no public way. tests/integration has a contract for each.

They can change in any minor release, which is why pyproject.toml bounds that.
"""
