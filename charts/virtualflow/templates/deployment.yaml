apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "virtualflow.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "virtualflow.labels" . | nindent 4 }}
spec:
  replicas: {{ include "virtualflow.replicas" . }}
  selector:
    matchLabels: {{- include "virtualflow.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "virtualflow.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "virtualflow.name" . }}
      terminationGracePeriodSeconds: 10
      topologySpreadConstraints:
        # Nodes that are cordoned or lost do not count, so the replicas share a node only if there is no other.
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          matchLabelKeys: [pod-template-hash]  # Nor do the replicas that an upgrade is replacing.
          labelSelector:
            matchLabels: {{- include "virtualflow.selector" . | nindent 14 }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "virtualflow.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --key-file=/etc/virtualflow/key
            - --lease={{ .Release.Namespace }}/{{ include "virtualflow.name" . }}
            - --pod-name=$(POD_NAME)
            - --health-address=$(POD_IP)
            - --log-level={{ .Values.logLevel }}
            - --log-format={{ .Values.logFormat }}
            {{- if .Values.metrics.enabled }}
            - --metrics-address=$(POD_IP)
            {{- end }}
            {{- if include "virtualflow.secureMetrics" . }}
            - --metrics-certificate=/etc/virtualflow-metrics
            {{- end }}
            {{- if kindIs "bool" .Values.encrypted }}
            - --encrypted={{ .Values.encrypted }}
            {{- end }}
            {{- if .Values.networkPolicy.enabled }}
            - --network-policy-from={{ .Release.Namespace }}
            {{- if .Values.networkPolicy.openDeclaredPorts }}
            - --open-declared-ports
            {{- end }}
            {{- end }}
            {{- if include "virtualflow.disruptionBudgets" . }}
            - --disruption-budgets
            {{- end }}
            {{- range .Values.namespaces }}
            - --namespace={{ . }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: health, containerPort: 8080}
            {{- if .Values.metrics.enabled }}
            - {name: metrics, containerPort: 9090}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: key, mountPath: /etc/virtualflow, readOnly: true}
            {{- if include "virtualflow.secureMetrics" . }}
            - {name: metrics-certificate, mountPath: /etc/virtualflow-metrics, readOnly: true}
            {{- end }}
      volumes:
        - name: key
          secret:
            secretName: {{ .Values.existingKeySecret | default (printf "%s-key" (include "virtualflow.name" .)) | quote }}
        {{- if include "virtualflow.secureMetrics" . }}
        - name: metrics-certificate
          secret:
            secretName: {{ include "virtualflow.metricsCertificate" . | quote }}
        {{- end }}
{{- if gt (include "virtualflow.replicas" . | int) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "virtualflow.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "virtualflow.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "virtualflow.selector" . | nindent 6 }}
{{- end }}
