monitoring:
  name: kube-prometheus-stack
  version: 88.5.3
  repository: https://prometheus-community.github.io/helm-charts
gpu-operator:
  name: gpu-operator
  version: v26.7.0
  repository: https://helm.ngc.nvidia.com/nvidia
argo:
  name: argo-workflows
  version: 1.0.18
  repository: https://argoproj.github.io/argo-helm
vllm:
  name: vllm-stack
  version: 0.1.12
  repository: https://vllm-project.github.io/production-stack
