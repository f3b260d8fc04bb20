apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "headrace.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- toYaml .Values.config | nindent 4 }}
{{- if not .Values.apiKey.existingSecret }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "headrace.metadata" . | nindent 2 }}
stringData:
  api-key: {{ required "Set apiKey.existingSecret or apiKey.value, since the server needs an API key." .Values.apiKey.value | quote }}
{{- end }}
{{- if and .Values.cache.create (not .Values.cache.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "headrace.metadata" . | nindent 2 }}
spec:
  accessModes: [{{ .Values.cache.accessMode }}]
  {{- with .Values.cache.storageClassName }}
  storageClassName: {{ . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.cache.size }}
{{- end }}
