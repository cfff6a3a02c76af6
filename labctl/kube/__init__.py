"""A Kubernetes cluster: its API, Helm, and the share that its pods mount."""
