apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: aenv
resources:
  - namespace.yaml
  - node.yaml
  - gateway.yaml
configMapGenerator:
  # An overlay adds AENV_STORE and AENV_DOMAIN, with `behavior: merge`.
  - name: aenv
    literals:
      - AENV_LISTEN=0.0.0.0:8000
      - AENV_LOG_FORMAT=json
      - AENV_KEY_FILE=/etc/aenv/secrets/api-key
      - AENV_TEAMS_FILE=/etc/aenv/secrets/teams.toml
      - AENV_CLUSTER_SECRET_FILE=/etc/aenv/secrets/cluster-secret
