"""Compares jaxspec with llama.cpp and ik_llama.cpp. See docs/performance.md."""
