{{- define "virtualflow.name" -}}
{{ contains "virtualflow" .Release.Name | ternary .Release.Name (printf "%s-virtualflow" .Release.Name) | trunc 53 | trimSuffix "-" }}
{{- end }}

{{/* For objects outside the release's namespace, where two releases of one name could meet. */}}
{{- define "virtualflow.globalName" -}}
{{ include "virtualflow.name" . }}-{{ .Release.Namespace }}
{{- end }}

{{- define "virtualflow.metricsHost" -}}
{{ include "virtualflow.name" . }}-metrics.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "virtualflow.metricsCertificate" -}}
{{ .Values.metrics.existingCertificateSecret | default (printf "%s-metrics-certificate" (include "virtualflow.name" .)) }}
{{- end }}

{{/* Jobs' network policies admit the operator by its name and component. */}}
{{- define "virtualflow.selector" -}}
app.kubernetes.io/name: virtualflow
app.kubernetes.io/component: operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "virtualflow.labels" -}}
{{ include "virtualflow.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
