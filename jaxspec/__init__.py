"""Exact speculative decoding for local language models."""
