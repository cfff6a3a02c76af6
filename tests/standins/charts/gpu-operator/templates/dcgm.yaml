apiVersion: nvidia.com/v1
kind: ClusterPolicy
metadata: {name: cluster-policy}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: dcgm}
spec:
  selector: {matchLabels: {app: dcgm}}
  template:
    metadata: {labels: {app: dcgm}}
    spec:
      terminationGracePeriodSeconds: 1
      automountServiceAccountToken: false
      containers:
        - {name: main, image: "python:3.12-slim-trixie", command: [python3, /opt/standins/dcgm.py]}
---
apiVersion: v1
kind: Service
metadata: {name: dcgm}
spec: {selector: {app: dcgm}, ports: [{port: 9400}]}
