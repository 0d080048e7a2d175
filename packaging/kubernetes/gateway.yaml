apiVersion: v1
kind: ServiceAccount
metadata:
  name: aenv-gateway
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: aenv-gateway
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: aenv-gateway
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: aenv-gateway
subjects:
  - kind: ServiceAccount
    name: aenv-gateway
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: aenv-gateway
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: aenv-gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: aenv-gateway
    spec:
      serviceAccountName: aenv-gateway
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 990
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: aenv-gateway
      containers:
        - name: gateway
          image: aenv
          args: [aenv-server, gateway]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          resources:
            requests:
              cpu: 500m
              memory: 256Mi
          envFrom:
            - configMapRef:
                name: aenv
          ports:
            - name: api
              containerPort: 8000
          readinessProbe:
            httpGet:
              path: /ready
              port: api
            periodSeconds: 2
          livenessProbe:
            httpGet:
              path: /health
              port: api
            timeoutSeconds: 5
          lifecycle:
            # It has left the service by then, and most calls have finished.
            preStop:
              exec:
                command: [sleep, "60"]
          volumeMounts:
            - name: state
              mountPath: /var/lib/aenv
            - name: secrets
              mountPath: /etc/aenv/secrets
              readOnly: true
      volumes:
        - name: state
          emptyDir: {}
        - name: secrets
          secret:
            secretName: aenv
---
apiVersion: v1
kind: Service
metadata:
  name: aenv
spec:
  selector:
    app.kubernetes.io/name: aenv-gateway
  ports:
    - name: api
      port: 8000
      targetPort: api
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: aenv-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: aenv-gateway
