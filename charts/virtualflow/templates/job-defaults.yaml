{{- $data := dict }}
{{- range $key, $value := .Values.jobDefaults }}
{{- if $value }}{{ $_ := set $data $key $value }}{{ end }}
{{- end }}
{{- if $data }}
{{- /* `virtualflow submit` looks in the job's namespace and in kube-public, since it does not know the operator's. */}}
{{- range $namespace := .Values.namespaces | default (list "kube-public") }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: virtualflow-defaults
  namespace: {{ quote $namespace }}
  labels: {{- include "virtualflow.labels" $ | nindent 4 }}
data: {{- toYaml $data | nindent 2 }}
{{- end }}
{{- if empty .Values.namespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: virtualflow-defaults
  namespace: kube-public
  labels: {{- include "virtualflow.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [virtualflow-defaults]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: virtualflow-defaults
  namespace: kube-public
  labels: {{- include "virtualflow.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: virtualflow-defaults
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:authenticated
{{- end }}
{{- end }}
