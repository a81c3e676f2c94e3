"""Image encoders. Their parameters have the names of llama.cpp's mmproj files, which all families share."""
