apiVersion: v2
name: vllm-stack
description: A stand-in, with only what labctl relies on.
version: 0.0.0
