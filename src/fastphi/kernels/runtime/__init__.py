"""How kernels are compiled, described and launched. Nothing here knows a basis or a loss."""
