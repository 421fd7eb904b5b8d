"""Converting models to low-bit formats, and comparing the result with the original."""
