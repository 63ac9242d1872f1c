{{- $name := include "virtualflow.name" . }}
{{- $labels := include "virtualflow.labels" . | fromYaml }}
{{- $metrics := .Values.metrics }}
{{- if $metrics.enabled }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "virtualflow.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
{{- else if or $metrics.serviceMonitor.enabled $metrics.rules.enabled $metrics.dashboard.enabled }}
{{- fail "metrics.serviceMonitor, metrics.rules and metrics.dashboard need metrics.enabled=true." }}
{{- end }}
{{- if $metrics.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) $metrics.serviceMonitor.labels $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "virtualflow.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ $metrics.serviceMonitor.interval }}
      # So that `namespace` stays the job's, and does not become the operator's.
      honorLabels: true
      {{- if include "virtualflow.secureMetrics" . }}
      scheme: https
      authorization:
        credentials: {name: {{ $name }}-scraper, key: token}
      tlsConfig:
        serverName: {{ include "virtualflow.metricsHost" . }}
        ca:
          secret: {name: {{ include "virtualflow.metricsCertificate" . | quote }}, key: ca.crt}
      {{- end }}
{{- end }}
{{- if $metrics.rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) $metrics.rules.labels $labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $metrics.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) $metrics.dashboard.labels $labels | toYaml | nindent 4 }}
data:
  virtualflow.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
