{{/* `helm upgrade --reuse-values` hides this chart's values.yaml, and passes on the stored values of the first install. So each value that those may lack has a default here. */}}
{{- define "virtualflow.replicas" -}}
{{ dig "replicas" 2 .Values.AsMap | int }}
{{- end }}

{{- define "virtualflow.disruptionBudgets" -}}
{{ dig "disruptionBudgets" "enabled" true .Values.AsMap | ternary "true" "" }}
{{- end }}

{{- define "virtualflow.secureMetrics" -}}
{{ and .Values.metrics.enabled (dig "metrics" "secure" true .Values.AsMap) | ternary "true" "" }}
{{- end }}

{{/* A stored number comes back as a float, which would print as 2.0261229e+07. */}}
{{- define "virtualflow.image" -}}
{{- $tag := .Values.image.tag }}
{{- .Values.image.repository }}:{{ kindIs "string" $tag | ternary $tag (int64 $tag) }}
{{- end }}
