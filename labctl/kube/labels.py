"""The labels that labctl puts on nodes and objects, and the name of the GPU resource."""

# On nodes: the GPU's name, or the pool's name if the node has no GPU.
GPU_LABEL = "labctl.dev/gpu"
POOL_LABEL = "labctl.dev/pool"
# On every object that a lab creates: the lab's name.
LAB_LABEL = "labctl.dev/lab"
# On pods: what they are for, and the benchmark that they belong to.
ROLE_LABEL = "labctl.dev/role"
BENCHMARK_LABEL = "labctl.dev/benchmark"

GPU_RESOURCE = "nvidia.com/gpu"
