"""Access to a Kubernetes cluster: its API, Helm, and the shared volume that its pods mount."""
