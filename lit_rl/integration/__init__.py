"""Every patch and private name of Lightning. Each has a contract test."""
