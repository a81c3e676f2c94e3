"""Drafters: cheap guesses at the next tokens, which the target then checks."""
