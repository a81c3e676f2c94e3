"""Several models from one server, each in a process of its own. The server's own process imports no JAX."""
