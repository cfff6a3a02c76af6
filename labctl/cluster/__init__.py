"""The lab's cluster as a site: a benchmark is an Argo workflow, and each engine a release of the vLLM stack."""
