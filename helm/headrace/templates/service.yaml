apiVersion: v1
kind: Service
metadata:
  {{- include "headrace.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "headrace.labels" . | nindent 4 }}
  ports:
    - { name: openai, port: 9000, targetPort: openai }
    - { name: http, port: 8000, targetPort: http }
    - { name: grpc, port: 8001, targetPort: grpc }
    - { name: metrics, port: 8002, targetPort: metrics }
