{{- $service := .Values.router.service }}
apiVersion: v1
kind: Service
metadata: {{- include "baton.metadata" (dict "root" . "annotations" $service.annotations) | nindent 2 }}
spec:
  type: {{ $service.type }}
  {{- range $key, $value := pick $service "ipFamilyPolicy" "ipFamilies" }}
  {{- if $value }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  selector: {{- include "baton.routerSelector" . | nindent 4 }}
  ports:
    - name: grpc
      port: {{ $service.grpcPort }}
      targetPort: grpc
      {{- if not .Values.tls.secret }}
      appProtocol: kubernetes.io/h2c
      {{- end }}
    - name: http
      port: {{ $service.httpPort }}
      targetPort: http
---
apiVersion: v1
kind: Service
metadata: {{- include "baton.metadata" (dict "root" . "suffix" "-workers") | nindent 2 }}
spec:
  clusterIP: None
  # Routers learn of a worker while it loads, and link to it once it is ready.
  publishNotReadyAddresses: true
  selector: {{- include "baton.workerSelector" . | nindent 4 }}
  ports:
    - {name: link, port: 50061, targetPort: link}
    - {name: http, port: 9091, targetPort: http}
