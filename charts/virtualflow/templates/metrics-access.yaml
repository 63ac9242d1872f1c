{{- if include "virtualflow.secureMetrics" . }}
{{- $name := include "virtualflow.name" . }}
{{- $global := include "virtualflow.globalName" . }}
{{- $labels := include "virtualflow.labels" . }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $global }}-metrics-reviews
  labels: {{- $labels | nindent 4 }}
rules:
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $global }}-metrics-reviews
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $global }}-metrics-reviews}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
# Bind this to a scraper of your own.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $global }}-metrics-reader
  labels: {{- $labels | nindent 4 }}
rules:
  - nonResourceURLs: [/metrics]
    verbs: [get]
{{- if not .Values.metrics.existingCertificateSecret }}
{{- $secret := include "virtualflow.metricsCertificate" . }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $secret }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
data:
  {{- with (lookup "v1" "Secret" .Release.Namespace $secret).data }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  {{- $host := include "virtualflow.metricsHost" . }}
  {{- $authority := genCA "virtualflow-metrics-ca" 3650 }}
  {{- $certificate := genSignedCert "virtualflow-metrics" nil (list $host) 3650 $authority }}
  ca.crt: {{ $authority.Cert | b64enc }}
  tls.crt: {{ $certificate.Cert | b64enc }}
  tls.key: {{ $certificate.Key | b64enc }}
  {{- end }}
{{- end }}
{{- if .Values.metrics.serviceMonitor.enabled }}
---
# The ServiceMonitor's own account, so that Prometheus need not show us a token with its own rights.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-scraper
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: {{ $name }}-scraper
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
  annotations:
    kubernetes.io/service-account.name: {{ $name }}-scraper
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $global }}-metrics-reader
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $global }}-metrics-reader}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-scraper, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
{{- end }}
