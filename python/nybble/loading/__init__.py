"""From a checkpoint's tensors to the weights of a model's layers, on a device."""
