# The real Prometheus, with a fixed target in place of an operator.
apiVersion: monitoring.coreos.com/v1
kind: Prometheus
metadata: {name: main}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: prometheus}
data:
  config.yaml: |
    scrape_configs:
      - job_name: dcgm
        scrape_interval: 1s
        static_configs:
          - targets: ["dcgm.{{ last .Values.prometheusOperator.namespaces.additional }}.svc.cluster.local:9400"]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prometheus
  labels: {app.kubernetes.io/instance: {{ .Release.Name }}}
spec:
  selector: {matchLabels: {app: prometheus}}
  template:
    metadata: {labels: {app: prometheus}}
    spec:
      volumes: [{name: config, configMap: {name: prometheus}}]
      containers:
        - name: main
          image: python:3.12-slim-trixie
          command: [prometheus, --config.file=/config/config.yaml, --storage.tsdb.path=/tmp/data]
          volumeMounts: [{name: config, mountPath: /config}]
---
apiVersion: v1
kind: Service
metadata: {name: prometheus-operated}
spec: {selector: {app: prometheus}, ports: [{port: 9090}]}
