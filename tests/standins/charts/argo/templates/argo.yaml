apiVersion: v1
kind: ServiceAccount
metadata: {name: argo}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: argo}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects: [{kind: ServiceAccount, name: argo, namespace: {{ .Release.Namespace }}}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: labctl-argo-workflow-controller
  labels: {app.kubernetes.io/instance: {{ .Release.Name }}}
spec:
  selector: {matchLabels: {app: argo}}
  template:
    metadata: {labels: {app: argo}}
    spec:
      serviceAccountName: argo
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: python:3.12-slim-trixie
          command: [python3, -u, /opt/standins/argo.py, {{ .Release.Namespace }}]
