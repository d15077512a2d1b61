# The objects that tests/cluster/run adds under load. None needs a controller that a cluster may lack.
commonLabels: {team: inference}
serviceAccount: {create: true}

router:
  # Three routers run by then, and turning the autoscaler on must keep them.
  replicas: 2
  autoscaling:
    enabled: true
    minReplicas: 1
    maxReplicas: 3
    behavior: {scaleDown: {selectPolicy: Disabled}}

poolDefaults:
  serviceAccount: {create: true, annotations: {example.com/role: read-weights}}
  chatTemplate: "{% for message in messages %}{{ message.role }} says {{ message.content }}{% endfor %}"
  initContainers:
    - name: copy
      command: [cp, /greeting/text, /scratch/text]
      volumeMounts:
        - {name: greeting, mountPath: /greeting}
        - {name: scratch, mountPath: /scratch}
  extraVolumes:
    - {name: greeting, configMap: {name: greeting}}
    - {name: scratch, emptyDir: {}}
  extraVolumeMounts:
    - {name: scratch, mountPath: /scratch}

ingress: {enabled: true, className: none, hosts: [{host: http.baton.test}]}
grpcIngress: {enabled: true, className: none, hosts: [{host: grpc.baton.test}]}

extraObjects:
  - apiVersion: v1
    kind: ConfigMap
    metadata: {name: greeting}
    data: {text: "hello from {{ .Release.Name }}"}
