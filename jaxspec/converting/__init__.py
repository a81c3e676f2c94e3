"""Writes a safetensors checkpoint as a GGUF in llama.cpp's dialect."""
