steps:
  - apply: samples/postgresql.yaml
  - wait: {kind: postgresql, name: shop, condition: Ready}
  - patch:
      kind: postgresql
      name: shop
      with:
        metadata: {annotations: {postgres.windvane.dev/switchover: shop-1, postgres.windvane.dev/when-deleted: Delete}}
        spec: {users: {reports: [createdb]}}
  - wait: {kind: postgresql, name: shop, condition: Ready}
  - delete: {kind: postgresql, name: shop}
exempt:
  - {kind: ConfigMap, name: "*.ledger.*", field: data, why: it counts its changes and names copies by chance}
  - {kind: Secret, name: "reports.*", from: [child-deleted], why: a lost password is never silently made anew}
  - {kind: Pod, field: metadata.labels.spilo-role, why: &failover deleting the primary's pod makes the other the primary}
  - {kind: postgresql, field: status.primary, why: *failover}
  - {kind: postgresql, field: status.members, why: *failover}
  - {kind: postgresql, field: status.conditions.Synchronous.message, why: *failover}
  - kind: postgresql
    field: metadata.annotations.postgres.windvane.dev/history
    from: [orphan]
    why: it records that a manifest which is applied again has inherited its data
patience: 120s
