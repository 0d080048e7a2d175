# Nodes learn of each other from the gateways, and so have no right in Kubernetes.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: aenv-node
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: aenv-node
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: aenv-node
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: aenv-node
    spec:
      serviceAccountName: aenv-node
      enableServiceLinks: false
      # An eviction would leave no time to drain.
      priorityClassName: system-node-critical
      nodeSelector:
        aenv/node: "true"
      terminationGracePeriodSeconds: 1200
      containers:
        - name: node
          image: aenv
          securityContext:
            privileged: true
          # For the two services. The node admits guests by the memory that the machine has free.
          resources:
            requests:
              cpu: "1"
              memory: 2Gi
          envFrom:
            - configMapRef:
                name: aenv
            - secretRef:
                name: aenv-store
                optional: true
          env:
            - name: AENV_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # The pod does not have this address, and guests must not reach it even if it is public.
            - name: AENV_HOST_ADDRESSES
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
          ports:
            - name: api
              containerPort: 8000
            - name: cluster
              containerPort: 8001
          # No liveness probe: a restart of the container would end every guest.
          readinessProbe:
            httpGet:
              path: /ready
              port: api
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sh, -c, 'head -n 1 "$AENV_KEY_FILE" | aenv auth && aenv node drain']
          volumeMounts:
            - name: state
              mountPath: /var/lib/aenv
            - name: devices
              mountPath: /dev
            - name: secrets
              mountPath: /etc/aenv/secrets
              readOnly: true
      volumes:
        - name: state
          hostPath:
            path: /var/lib/aenv
            type: DirectoryOrCreate
        - name: devices
          hostPath:
            path: /dev
        - name: secrets
          secret:
            secretName: aenv
