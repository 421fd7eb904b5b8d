"""Models, contexts and text generation, on top of one backend per kind of device."""
