"""From a point's records to its figures and its validity. Nothing here does I/O."""
