"""The engine: the fused step, the loop around it, and the controller of the draft length."""
