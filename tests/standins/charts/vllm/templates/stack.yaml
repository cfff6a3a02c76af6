{{- $all := .Values.servingEngineSpec }}
{{- $model := first $all.modelSpec }}
{{- $router := .Values.routerSpec }}
{{- $instance := dict "app.kubernetes.io/instance" .Release.Name }}
{{- $labels := merge (dict "release" $all.labels.release "helm-release-name" .Release.Name) $instance }}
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
      volumes: {{ toJson $model.extraVolumes }}
      containers:
        - name: vllm
          image: {{ $model.repository }}:{{ $model.tag }}
          command: {{ toJson (concat (list "vllm" "serve" $model.modelURL) $model.vllmConfig.extraArgs) }}
          resources: {{ toJson $model.resources }}
          volumeMounts: {{ toJson $model.extraVolumeMounts }}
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
