"""Converting models to low-bit formats, calibrating them, and comparing the result with the original."""
