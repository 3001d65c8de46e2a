# The proxy as a native sidecar (Kubernetes 1.29 or later). It starts before the application, and is
# stopped after it. docs/containers.md explains the choice of network, and the locked-memory limit.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  selector:
    matchLabels: {app: app}
  template:
    metadata:
      labels: {app: app}
      annotations:
        # SR-IOV: the name of your NetworkAttachmentDefinition. For the host's network, remove this,
        # set hostNetwork: true and dnsPolicy: ClusterFirstWithHostNet, and ask for the resource of
        # the shared-device plugin below.
        k8s.v1.cni.cncf.io/networks: rdma-network
    spec:
      initContainers:
        - name: rdmux
          image: rdmux:0.2.0
          restartPolicy: Always
          args: ["proxy"]
          env:
            - {name: RDMUX_UPSTREAM, value: "rdma://192.0.2.1:6379"}
            # The probes come to the pod's own address, which may be IPv6. The brackets suit both kinds.
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: RDMUX_METRICS, value: "[$(POD_IP)]:8379"}
            - {name: RDMUX_LOG_FORMAT, value: json}
          ports:
            - {name: metrics, containerPort: 8379}
          # The application starts once this passes. Use /healthz if it should start without Redis.
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 64Mi}
            limits:
              memory: 3Gi # The default --max-total-buffer fits this.
              # As your device plugin names it. Keep it here, since the SR-IOV resource injector skips init containers.
              example.com/rdma_vf: 1
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
      containers:
        - name: app
          image: app:1.0
          env:
            - {name: REDIS_URL, value: "redis://127.0.0.1:6379"}
