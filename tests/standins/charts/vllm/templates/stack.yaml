{{- $all := .Values.servingEngineSpec }}
{{- $model := first $all.modelSpec }}
{{- $router := .Values.routerSpec }}
{{- $instance := dict "app.kubernetes.io/instance" .Release.Name }}
{{- $labels := merge (dict "release" $all.labels.release "helm-release-name" .Release.Name) $instance }}
{{- $config := $model.vllmConfig }}
{{- $caching := ternary "--enable-prefix-caching" "--no-enable-prefix-caching" $config.enablePrefixCaching }}
{{- $serve := list "vllm" "serve" $model.modelURL "--host" "0.0.0.0" "--port" "8000" $caching }}
{{- $serve = concat $serve (list "--tensor-parallel-size" (toString $config.tensorParallelSize)) $config.extraArgs }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-m-deployment-vllm
  labels: {{ toJson (merge dict $labels $model.labels) }}
spec:
  replicas: {{ $model.replicaCount }}
  selector: {matchLabels: {{ toJson $labels }}}
  template:
    metadata: {labels: {{ toJson (merge dict $labels $model.podLabels) }}}
    spec:
      hostname: {{ .Release.Name }}-m
      securityContext: {{ toJson $all.securityContext }}
      tolerations: {{ toJson $all.tolerations }}
      affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: {{ toJson $model.nodeSelectorTerms }}}}}
      volumes: {{ toJson (append $model.extraVolumes (dict "name" "shm" "emptyDir" (dict "medium" "Memory"))) }}
      containers:
        - name: vllm
          image: {{ $model.repository }}:{{ $model.tag }}
          command: {{ toJson $serve }}
          env: {{ toJson (append $all.env (dict "name" "PROMETHEUS_MULTIPROC_DIR" "value" "/tmp")) }}
          resources: {{ toJson $model.resources }}
          volumeMounts: {{ toJson (append $model.extraVolumeMounts (dict "name" "shm" "mountPath" "/dev/shm")) }}
          readinessProbe: {{ toJson (merge (dict "httpGet" (dict "path" "/health" "port" 8000)) $all.readinessProbe) }}
{{- if $router.enableRouter }}
{{- $labels = merge dict $instance (omit $router.labels "environment") }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-deployment-router
  labels: {{ toJson $labels }}
spec:
  selector: {matchLabels: {{ toJson $labels }}}
  template:
    metadata: {labels: {{ toJson $labels }}}
    spec:
      serviceAccountName: labctl-workflow
      containers:
        - name: router-container
          image: {{ $router.repository }}:{{ $router.tag }}
          args: [--k8s-namespace, {{ .Release.Namespace }}, --k8s-label-selector, release={{ $all.labels.release }}]
          readinessProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 1}
{{- end }}
