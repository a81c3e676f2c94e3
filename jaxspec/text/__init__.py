"""Text in and out: tokenizers, chat templates, streaming and prompts files. Nothing here needs JAX."""
