apiVersion: v1
kind: Namespace
metadata:
  name: aenv
  labels:
    # The nodes make jails, cgroups and network namespaces.
    pod-security.kubernetes.io/enforce: privileged
