"""The `rankwise` command. Only `rankwise demo` imports torch."""
