"""Target models, their checkpoints and the ops that they run on. Importing this loads no JAX."""
