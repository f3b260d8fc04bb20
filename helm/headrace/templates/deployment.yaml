{{- $name := include "headrace.name" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "headrace.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "headrace.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "headrace.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include (print .Template.BasePath "/config.yaml") . | sha256sum }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The pause container then collects the processes that end, as an init would.
      shareProcessNamespace: true
      terminationGracePeriodSeconds: {{ add (index .Values.config "drain-timeout" | default 30) 20 }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: headrace
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args: [{{ .Values.model | quote }}, --config=/etc/headrace/config.yaml]
          env:
            - name: HEADRACE_API_KEY
              valueFrom:
                secretKeyRef:
                  name: {{ .Values.apiKey.existingSecret | default $name }}
                  key: api-key
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - { name: openai, containerPort: 9000 }
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
            - { name: metrics, containerPort: 8002 }
          startupProbe:
            httpGet: { path: /v2/health/ready, port: http }
            periodSeconds: 5
            failureThreshold: {{ div .Values.startupSeconds 5 }}
          livenessProbe:
            httpGet: { path: /v2/health/live, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /health, port: openai }
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # The Service needs a moment to stop sending requests to a pod that is ending.
            preStop:
              exec:
                command: [sleep, "5"]
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - { name: config, mountPath: /etc/headrace }
            - { name: shared-memory, mountPath: /dev/shm }
            - { name: cache, mountPath: /root/.cache }
      volumes:
        - name: config
          configMap:
            name: {{ $name }}
        - name: shared-memory
          emptyDir:
            medium: Memory
            sizeLimit: {{ .Values.sharedMemory }}
        - name: cache
          {{- if or .Values.cache.existingClaim .Values.cache.create }}
          persistentVolumeClaim:
            claimName: {{ .Values.cache.existingClaim | default $name }}
          {{- else }}
          emptyDir: {}
          {{- end }}
