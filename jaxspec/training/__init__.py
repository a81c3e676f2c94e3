"""`jaxspec train`: the target writes and is recorded, then a head is fitted to the recording."""
