apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "virtualflow.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "virtualflow.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "virtualflow.name" . }}-lease
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "virtualflow.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "virtualflow.name" . }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "virtualflow.name" . }}-lease
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "virtualflow.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "virtualflow.name" . }}-lease
subjects:
  - kind: ServiceAccount
    name: {{ include "virtualflow.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- range $namespace := .Values.namespaces | default (list "") }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ include "virtualflow.globalName" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "virtualflow.labels" $ | nindent 4 }}
rules:
  - apiGroups: [virtualflow.dev]
    resources: [virtualflowjobs]
    verbs: [get, list, watch, delete]
  - apiGroups: [virtualflow.dev]
    resources: [virtualflowjobs/status]
    verbs: [patch]
  # patch takes Kueue's finalizer off a pod that is to be replaced.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, patch, delete]
  # For blockOwnerDeletion, where the API server checks that, as on OpenShift.
  - apiGroups: [virtualflow.dev]
    resources: [virtualflowjobs/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims, resourceclaimtemplates]
    verbs: [get]
  {{- if include "virtualflow.disruptionBudgets" $ }}
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [create, patch]
  {{- end }}
  - apiGroups: [""]
    resources: [secrets, events]
    verbs: [create]
  {{- if empty $namespace }}
  - apiGroups: [virtualflow.dev]
    resources: [virtualflowpools]
    verbs: [list, watch]
  - apiGroups: [virtualflow.dev]
    resources: [virtualflowpools/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims, resourceclaimtemplates, resourceslices]
    verbs: [list, watch]
  {{- end }}
  {{- if $.Values.networkPolicy.enabled }}
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create, patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ include "virtualflow.globalName" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "virtualflow.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ include "virtualflow.globalName" $ }}
subjects:
  - kind: ServiceAccount
    name: {{ include "virtualflow.name" $ }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
