# Llama 3 8B on four hosts of eight GPUs, as a JobSet. Each host is a slice.
# It needs an image with Slicewise and its cuda extra, and a ReadWriteMany claim named "shared".
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: slicewise
spec:
  network:
    enableDNSHostnames: true
  failurePolicy:
    maxRestarts: 100  # of all pods, which resume from the newest checkpoint
    rules:
      - name: bad_input  # the Job's podFailurePolicy, below
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: hosts
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          parallelism: 4
          completions: 4
          backoffLimit: 0
          podFailurePolicy:
            rules:
              - action: FailJob
                onExitCodes: {containerName: train, operator: In, values: [2]}
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 300  # time to save after SIGTERM
              containers:
                - name: train
                  image: YOUR_IMAGE
                  workingDir: /shared
                  command: [slicewise, train, llama3-8b]
                  args:
                    - run.dir=runs/llama3-8b
                    - optim.accumulate=16
                    - data.train=corpus/
                    - data.tokenizer=tokenizer.json
                    - data.cache=cache
                  env:
                    - name: SLICEWISE_COORDINATOR  # the first pod: JOBSET-JOB-0-0.JOBSET
                      value: slicewise-hosts-0-0.slicewise:8476
                    - name: SLICEWISE_HOSTS
                      value: "4"
                    - name: SLICEWISE_HOST_ID
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
                  resources:
                    limits:
                      nvidia.com/gpu: 8
                  volumeMounts:
                    - name: shared
                      mountPath: /shared
              volumes:
                - name: shared
                  persistentVolumeClaim:
                    claimName: shared
