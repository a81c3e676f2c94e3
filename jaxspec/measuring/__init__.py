"""Timing of passes and of whole requests, behind `jaxspec bench`."""
