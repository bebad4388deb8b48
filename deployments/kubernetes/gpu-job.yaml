# One conversion on one GPU, recorded on your Prefect server.
# It is checked against Kubernetes' schema, but has not been run on a cluster.
apiVersion: batch/v1
kind: Job
metadata:
  name: shardflow-convert
spec:
  backoffLimit: 2 # a second pod finishes or clears what the first one left
  podFailurePolicy:
    rules:
      - action: FailJob # a failed verification or a bad request would only fail again
        onExitCodes:
          operator: In
          values: [1, 2]
  template:
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
      containers:
        - name: shardflow
          image: shardflow:0.1.0 # deployments/Dockerfile, pushed to your registry
          command: [shardflow, convert]
          args:
            - s3://training/cosmos-4b/model.pt
            - s3://models/cosmos-4b-tp4
            - --tp=4
            - --device=cuda
            - --memory=2GiB
            - --prefect
          env:
            - name: PREFECT_API_URL
              value: http://prefect-server:4200/api
          envFrom:
            - secretRef:
                name: shardflow-storage # AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
          resources:
            requests:
              cpu: "4"
              memory: 6Gi
            limits:
              memory: 6Gi
              nvidia.com/gpu: 1
