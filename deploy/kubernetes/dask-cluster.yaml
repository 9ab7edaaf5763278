# GPU workers for the Dask operator. Clients connect to tcp://camels-scheduler:8786.
# It needs the claims `camels-lake` and `camels-results` (ReadWriteMany).
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: camels
spec:
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: camels-lake:gpu
          args: [dask, scheduler, --preload, camels_lake.dashboard]
          ports:
            - { name: tcp-comm, containerPort: 8786 }
            - { name: http-dashboard, containerPort: 8787 }
          readinessProbe:
            tcpSocket: { port: tcp-comm } # /health is behind the dashboard's secret
          volumeMounts:
            - { name: lake, mountPath: /srv/camels/lake, readOnly: true }
      volumes:
        - { name: lake, persistentVolumeClaim: { claimName: camels-lake } }
    service:
      selector: { dask.org/cluster-name: camels, dask.org/component: scheduler }
      ports:
        - { name: tcp-comm, port: 8786, targetPort: tcp-comm }
        - { name: http-dashboard, port: 8787, targetPort: http-dashboard }
  worker:
    replicas: 4
    spec:
      containers:
        - name: worker
          image: camels-lake:gpu
          args: [dask, cuda, worker, --name, $(DASK_WORKER_NAME), --preload, camels_lake.dashboard]
          env:
            # Dask's default slows every large allocation.
            - name: DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON
              value: '{"MALLOC_TRIM_THRESHOLD_": None}'
          resources:
            limits: { cpu: "8", memory: 32Gi, nvidia.com/gpu: "1" }
          volumeMounts:
            - { name: lake, mountPath: /srv/camels/lake, readOnly: true }
            - { name: results, mountPath: /srv/camels/results }
      volumes:
        - { name: lake, persistentVolumeClaim: { claimName: camels-lake } }
        - { name: results, persistentVolumeClaim: { claimName: camels-results } }
---
# Whoever reaches the scheduler can run code, so only this namespace and the operator may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: camels-dask
spec:
  podSelector:
    matchLabels: { dask.org/cluster-name: camels }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: dask-operator }
