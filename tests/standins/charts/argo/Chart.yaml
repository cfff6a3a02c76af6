apiVersion: v2
name: argo-workflows
description: A stand-in, with only what labctl relies on.
version: 0.0.0
