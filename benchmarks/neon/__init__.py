"""The NEON loops as clang builds them, without an Arm processor."""
