"""What every part of the library needs from JAX: tracing, loops, products and compilation."""
