"""From a `Cast` and a tensor to the numbers that a kernel launch takes."""
