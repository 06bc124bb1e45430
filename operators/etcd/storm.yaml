steps:
  - apply: samples/etcd.yaml
  - wait: {kind: EtcdCluster, name: store, condition: Ready}
  - patch: {kind: EtcdCluster, name: store, with: {spec: {replicas: 2, storage: {whenDeleted: Delete}}}}
  - wait: {kind: EtcdCluster, name: store, condition: Ready}
  - delete: {kind: EtcdCluster, name: store}
exempt:
  - {kind: EtcdCluster, field: status.leader, why: any member may win an election}
patience: 120s
