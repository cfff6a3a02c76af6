"""Creates, inspects and destroys a lab."""
