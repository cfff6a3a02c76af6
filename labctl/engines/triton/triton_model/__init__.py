"""The code of the Triton model. It is copied into each model repository; labctl itself never imports it."""
