"""Finds a model's files and reads their headers. Weights are read later, tensor by tensor."""

from jaxspec.models.checkpoints.checkpoint import Checkpoint, StoredTensor
from jaxspec.models.checkpoints.sources import open_checkpoint

__all__ = ["Checkpoint", "StoredTensor", "open_checkpoint"]
