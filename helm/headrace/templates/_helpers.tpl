{{- define "headrace.name" -}}
{{- ternary .Release.Name (printf "%s-headrace" .Release.Name) (contains "headrace" .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "headrace.labels" -}}
app.kubernetes.io/name: headrace
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "headrace.metadata" -}}
name: {{ include "headrace.name" . }}
labels:
  {{- include "headrace.labels" . | nindent 2 }}
{{- end }}
