apiVersion: v2
name: gpu-operator
description: A stand-in, with only what labctl relies on.
version: 0.0.0
