# kubectl create secret generic optimum-ext --from-literal api-key=KEY && kubectl apply --filename deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: optimum-ext
spec:
  replicas: 1
  selector:
    matchLabels: {app: optimum-ext}
  template:
    metadata:
      labels: {app: optimum-ext}
    spec:
      enableServiceLinks: false  # or a service named optimum-ext-serve would set variables that look like our flags
      terminationGracePeriodSeconds: 120  # to finish the requests in hand
      securityContext: {runAsNonRoot: true, runAsUser: 1000}
      containers:
        - name: server
          image: optimum-ext  # as you have pushed it
          env:
            - {name: OPTIMUM_EXT_SERVE_MODEL, value: HuggingFaceTB/SmolLM2-360M-Instruct}
            - {name: OPTIMUM_EXT_SERVE_ACCESS_LOG, value: "true"}
            - {name: USER, value: server}  # torch asks for the user's name, which an arbitrary id lacks
            - name: OPTIMUM_EXT_API_KEY
              valueFrom:
                secretKeyRef: {name: optimum-ext, key: api-key}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            limits: {cpu: "4", memory: 8Gi}  # on Neuron, add aws.amazon.com/neuron: 1
          startupProbe:  # 503 until the model is ready, for up to half an hour
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:  # 503 once an engine is dead
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:  # the server stops listening at SIGTERM, so the service must have dropped it by then
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: optimum-ext
spec:
  selector: {app: optimum-ext}
  ports:
    - {name: http, port: 80, targetPort: http}
