# A router, two CPU workers, Prometheus, Grafana and Jaeger on one machine:
#   docker compose -f deploy/compose.yaml up --build
name: baton

x-baton: &baton
  image: baton:0.1.0
  read_only: true
  cap_drop: [ALL]
  restart: unless-stopped

x-tracing: &tracing
  OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318

services:
  router:
    <<: *baton
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [router, --listen, "0.0.0.0:50051", --http-listen, "0.0.0.0:8000", --worker, "worker:50061"]
    environment: *tracing
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8000:8000"]
    # Beyond --shutdown-grace-seconds. It exits as soon as its calls have ended.
    stop_grace_period: 310s

  worker:
    <<: *baton
    # The router's build makes the image.
    pull_policy: never
    # The link has no secret, as its port is open only to the containers of this file.
    command: [worker, --listen, "0.0.0.0:50061", --http-listen, "0.0.0.0:9091", --allow-open-link]
    environment:
      <<: *tracing
      BATON_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      BATON_THREADS: ${THREADS:-2}
      BATON_KV_TOKENS: ${KV_TOKENS:-32768}
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: ["cache:/var/cache/baton"]
    deploy: {replicas: 2}
    # Beyond --drain-seconds. It exits as soon as its generations have moved or ended.
    stop_grace_period: 610s

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/baton/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/baton.json
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/baton.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/baton.json:ro
    ports: ["127.0.0.1:3000:3000"]

  jaeger:
    image: jaegertracing/jaeger:2.10.0
    ports: ["127.0.0.1:16686:16686"]

volumes:
  cache:
