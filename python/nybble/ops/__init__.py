"""Public functions over arrays of any framework, one file per family."""
