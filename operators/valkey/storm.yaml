steps:
  - apply: samples/valkey.yaml
  - wait: {kind: ValkeyCluster, name: cache, condition: Ready}
  - patch: {kind: ValkeyCluster, name: cache, with: {spec: {shards: 2, storage: {whenDeleted: Delete}}}}
  - wait: {kind: ValkeyCluster, name: cache, condition: Ready}
  - delete: {kind: ValkeyCluster, name: cache}
exempt:
  - {kind: ValkeyCluster, field: status.members, why: any member of a shard may be its primary}
patience: 120s
