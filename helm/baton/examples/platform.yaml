# What a shared cluster often asks for. Give it after cpu.yaml or gpu.yaml, and keep either the Ingresses or the routes.
commonLabels: {team: inference}
serviceAccount: {create: true}
apiKeys: {secret: baton-keys}

router:
  autoscaling: {enabled: true, minReplicas: 3, maxReplicas: 12}
  priorityClassName: serving
  topologySpreadConstraints:
    - {maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: ScheduleAnyway}

poolDefaults:
  priorityClassName: serving
  # Joins the image's certificate authorities with the company's, for a proxy or a private hub.
  initContainers:
    - name: certificates
      command: [sh, -c, cat /etc/ssl/certs/ca-certificates.crt /company/ca.crt >/certificates/all.crt]
      volumeMounts:
        - {name: company, mountPath: /company}
        - {name: certificates, mountPath: /certificates}
  extraVolumes:
    - {name: company, configMap: {name: company-ca}}
    - {name: certificates, emptyDir: {}}
  extraVolumeMounts:
    - {name: certificates, mountPath: /certificates, readOnly: true}
  env:
    - {name: SSL_CERT_FILE, value: /certificates/all.crt}

ingress:
  enabled: true
  className: nginx
  annotations:
    nginx.ingress.kubernetes.io/proxy-body-size: 64m
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
  hosts: [{host: llm.example.com}]
  tls: [{secretName: llm-tls, hosts: [llm.example.com]}]
grpcIngress:
  enabled: true
  className: nginx
  annotations:
    nginx.ingress.kubernetes.io/backend-protocol: GRPC
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
  hosts: [{host: grpc.llm.example.com}]
  tls: [{secretName: llm-tls, hosts: [grpc.llm.example.com]}]

httpRoute:
  enabled: true
  parentRefs: [{name: public, namespace: gateways}]
  hostnames: [llm.example.com]
grpcRoute:
  enabled: true
  parentRefs: [{name: public, namespace: gateways}]
  hostnames: [grpc.llm.example.com]

extraObjects:
  - apiVersion: scheduling.k8s.io/v1
    kind: PriorityClass
    metadata: {name: serving}
    value: 100000
    description: "The pods of {{ .Release.Name }}"
